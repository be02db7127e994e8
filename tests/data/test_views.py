import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as T

from icvit.data.augment.canvas import pad_and_stack, render_batch, shrink
from icvit.data.augment.views import AugmentConfig, draw_views, render
from icvit.data.images import fit_square
from icvit.methods.dino.masks import MaskConfig, draw_masks

TOLERANCE = 1e-4  # in standard deviations of the image


@pytest.mark.parametrize("size", [8, 24, 70])
def test_rendering_matches_torchvision(size):
    rng = np.random.default_rng(size)
    images = [rng.normal(size=(2, *shape)).astype(np.float32) for shape in [(40, 64), (57, 31), (9, 9)]]
    sizes = np.array([image.shape[1:] for image in images])
    views = draw_views(rng, sizes, np.zeros((3, 2)), (0.05, 1), [0.5] * 8, AugmentConfig(jitter=0))
    rendered = render_batch(*pad_and_stack(images, size), views, size, torch.float32)
    for image, view in np.ndindex(3, 8):
        box = views.boxes[image, view].int().tolist()
        expected = T.resized_crop(torch.from_numpy(images[image]), *box, [size, size], v2.InterpolationMode.BICUBIC)
        upside_down, mirrored, transposed = views.flips[image, view]
        expected = T.vertical_flip(expected) if upside_down else expected
        expected = T.horizontal_flip(expected) if mirrored else expected
        expected = T.vertical_flip(torch.rot90(expected, dims=(1, 2))) if transposed else expected
        if sigma := views.blur[image, view].item():
            expected = T.gaussian_blur(expected, 2 * round(3 * sigma) + 1, sigma)
        torch.testing.assert_close(rendered[image, view], expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("small", [0, 3, 30])
def test_long_strips_take_about_the_memory_of_their_pixels(small):
    rng, shapes = np.random.default_rng(0), [(16, 1500), (1500, 16), (16, 1500), *[(16, 20)] * small, (1400, 16)]
    images = [rng.normal(size=(2, *shape)).astype(np.float32) for shape in shapes]
    planes, oversized = pad_and_stack(images, 16)
    assert planes.numel() + sum(part.planes.numel() for part in oversized) < 1.2 * sum(image.size for image in images)
    views = draw_views(rng, np.array(shapes), np.zeros((len(shapes), 2)), (0.005, 1), [0.5] * 3, AugmentConfig())
    for number, rendered in enumerate(render_batch(planes, oversized, views, 16, torch.float32)):
        alone = render(torch.from_numpy(images[number])[None], views._make(part[[number]] for part in views), 16)
        torch.testing.assert_close(rendered, alone[0], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("factor", [2, 3, 7])
def test_shrinking_averages_whole_squares(factor):
    planes = torch.randn(2, 30, 23)
    np.testing.assert_allclose(
        shrink(planes.numpy(), factor), torch.nn.functional.avg_pool2d(planes, factor), atol=1e-6
    )


def test_jitter_matches_torchvision_in_stored_units():
    rng, mean, std = np.random.default_rng(0), 0.3, 0.05
    stored = torch.from_numpy(rng.uniform(0.2, 0.4, (1, 1, 12, 12))).float()  # torchvision clips to [0, 1]
    config = AugmentConfig(aspect=(1, 1), flips=False, turns=False, jitter=1, brightness=0.4, shift=0)
    views = draw_views(rng, np.array([[12, 12]]), np.array([[-mean / std]]), (1, 1), [0] * 5, config)
    rendered = render((stored - mean) / std, views, 12)[0]
    for view, (contrast, gain, _) in zip(rendered, views.intensity[0, :, 0].tolist(), strict=True):
        expected = T.adjust_contrast(T.adjust_brightness(stored[0], gain), contrast)
        torch.testing.assert_close(view, (expected - mean) / std, rtol=0, atol=TOLERANCE)


def test_jitter_never_clips():
    planes = torch.tensor([-30000.0, -1, 2, 65535]).reshape(1, 1, 2, 2)
    config = AugmentConfig(aspect=(1, 1), flips=False, turns=False, jitter=1, brightness=0.4)
    views = draw_views(np.random.default_rng(0), np.array([[2, 2]]), np.zeros((1, 1)), (1, 1), [0] * 20, config)
    for view in render(planes, views, 2)[0]:
        assert np.corrcoef(view.flatten(), planes.flatten())[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(("shape", "area"), [((60, 80), (0.32, 1)), ((238, 374), (0.9, 1))])
def test_boxes_are_distributed_as_torchvisions(shape, area):
    ours = draw_views(np.random.default_rng(0), np.array([shape]), np.zeros((1, 1)), area, [0] * 1500, AugmentConfig())
    theirs = [v2.RandomResizedCrop.get_params(torch.empty(1, *shape), area, (3 / 4, 4 / 3)) for _ in range(1500)]
    for mine, reference in zip(ours.boxes[0].T, np.array(theirs).T, strict=True):
        assert stats.ks_2samp(mine, reference, method="asymp").pvalue > 1e-3


def test_all_eight_orientations_are_equally_likely():
    views = draw_views(
        np.random.default_rng(0), np.array([[9, 9]]), np.zeros((1, 1)), (1, 1), [0] * 4000, AugmentConfig()
    )
    assert stats.chisquare(np.bincount(views.flips[0].numpy() @ [1, 2, 4], minlength=8)).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(30, 47), (47, 30), (8, 8)])
def test_evaluation_input_matches_torchvision(shape):
    images = torch.randn(2, 3, *shape)
    torch.testing.assert_close(fit_square(images, 16, "crop", "bilinear"), T.center_crop(T.resize(images, 16), 16))
    torch.testing.assert_close(fit_square(images, 16, "squeeze", "bilinear"), T.resize(images, [16, 16]))


@pytest.mark.parametrize("side", [2, 6, 14, 37])
def test_masks_cover_half_the_crops_with_one_count_from_each_bin(side):
    rng, config, patches = np.random.default_rng(side), MaskConfig(), side * side
    edges = np.floor(np.linspace(0.1, 0.5, 9) * patches)
    for _ in range(20):
        counts = np.sort(draw_masks(rng, 16, side, config).sum(axis=1))
        assert not counts[:8].any() and (edges[:-1] <= counts[8:]).all() and (counts[8:] <= edges[1:]).all()
        assert counts.sum() <= config.bound(16, patches)


def test_masks_are_blocks_that_reach_every_patch_symmetrically():
    masks = draw_masks(np.random.default_rng(0), 4000, 14, MaskConfig(share=1)).reshape(-1, 14, 14)
    assert (masks[:, :, 1:] & masks[:, :, :-1]).sum() / masks[:, :, 1:].sum() > 0.7  # scattered patches give 0.35
    rate = masks.mean(axis=0)
    assert rate.min() > 0.01 and rate.mean() == pytest.approx(0.3, abs=0.01)
    for mirrored in (rate[::-1], rate[:, ::-1], rate.T):
        np.testing.assert_allclose(rate, mirrored, atol=0.05)
