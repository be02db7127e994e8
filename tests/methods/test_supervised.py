import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, stats
from scipy.interpolate import RBFInterpolator
from support import BASICS, MODEL, pack_arrays

from icvit import config as configs
from icvit.data.augment.distortions import DistortConfig, control_points, distort, draw_distortions
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.diversity import diverse_channels, token_diversity
from icvit.methods.supervised.method import Supervised
from icvit.methods.supervised.reconstruction import reconstruction
from icvit.models.classifier import proxy_logits
from icvit.training.trainer import Trainer

CPU = torch.device("cpu")


def build(sources, *settings, compiled=False):
    config = configs.load(FinetuneConfig, [*MODEL, *BASICS, "steps=100", *settings])
    config.resolve(1)
    job = Supervised(config, sources, None, CPU)
    return job, Trainer(job.objective, config, CPU, compiled)


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


@pytest.mark.parametrize("channels", [1, 3])
def test_token_diversity_matches_the_mean_over_all_pairs(channels):
    tokens = torch.randn(2, channels, 5, 4).double()
    pairs = list(itertools.permutations(itertools.product(range(channels), range(5)), 2))
    same = [cosine(image[a], image[b]) for image in tokens for a, b in pairs if a[0] == b[0]]
    different = [cosine(image[a], image[b]) for image in tokens for a, b in pairs if a[0] != b[0]] or [0.0]
    assert token_diversity(tokens, 0.5, 2).item() == pytest.approx(0.5 * np.mean(same) + 2 * np.mean(different))


def proxy_loss_by_hand(features, proxies, own, temperature):
    losses = []
    for feature, index in zip(F.normalize(features), own, strict=True):
        likeness = [(-(feature - proxy).square().sum() / temperature).exp() for proxy in F.normalize(proxies)]
        losses.append(-(likeness[index] / sum(likeness)).log())
    return torch.stack(losses).mean()


def test_the_proxy_loss_matches_the_distance_formula():
    features, proxies, labels = torch.randn(5, 4).double(), torch.randn(3, 4).double(), torch.tensor([2, 0, 0, 1, 2])
    actual = F.cross_entropy(proxy_logits(features, proxies, 0.07), labels)
    torch.testing.assert_close(actual, proxy_loss_by_hand(features, proxies, labels, 0.07))


@pytest.mark.parametrize("anchors", ["sampled", "all"])
def test_channel_diversity_is_the_proxy_loss_of_the_sampled_embeddings(sources, anchors):
    job, _ = build(sources[1:], "dichavit", "sampling.kind=hcs", f"loss.anchors={anchors}", "precision=fp64")
    task, batch = (
        job.objective,
        max((job.batches(step)[0][-1] for step in range(5)), key=lambda batch: len(batch.channels)),
    )
    ids = 2 + batch.channels  # after the first source's two channels
    rivals, own = (task.anchors, ids) if anchors == "all" else (task.anchors[ids], range(len(ids)))
    expected = proxy_loss_by_hand(task.model.channel_embed[ids], rivals, own, 0.07)
    torch.testing.assert_close(task([batch])[1]["channel_diversity_loss"], batch.weight * expected)


def test_the_reconstruction_loss_matches_the_per_patch_formula():
    predicted, patches = np.random.default_rng(0).normal(3, 2, (2, 6, 16))
    waves = np.exp(-2j * np.pi * np.outer(range(4), range(4)) / 4)
    terms = []
    for guess, patch in zip(predicted.reshape(6, 4, 4), patches.reshape(6, 4, 4), strict=True):
        target = (patch - patch.mean()) / np.sqrt(patch.var(ddof=1) + 1e-6)
        fourier = np.abs(np.abs(waves @ guess @ waves) - np.abs(waves @ target @ waves)).mean()
        terms.append(0.99 * ((guess - target) ** 2).mean() + 0.01 * fourier)
    assert reconstruction(torch.tensor(predicted), torch.tensor(patches), 0.01).item() == pytest.approx(np.mean(terms))


def assert_drawn_with(counts, chances):
    assert set(counts) <= set(chances)
    expected = np.array(list(chances.values())) * counts.total()
    assert stats.chisquare([counts[key] for key in chances], expected).pvalue > 1e-3


def test_hcs_draws_a_uniform_count_and_then_a_uniform_subset(sources):
    job, _ = build(sources[:1])
    counts = Counter(tuple(job.batches.plan(step, 0).channels) for step in range(3000))
    subsets = [subset for size in (1, 2, 3) for subset in itertools.combinations(range(3), size)]
    assert_drawn_with(counts, {subset: 1 / 3 if len(subset) == 3 else 1 / 9 for subset in subsets})


def test_dcs_prefers_channels_unlike_its_anchor(sources):
    job, _ = build(sources[:1], "dichavit")
    embeddings = torch.tensor([[1.0, 0], [1, 0.3], [-1, 1]])
    draws = (diverse_channels(embeddings, *job.batches.plan(step, 0).diverse, 0.8) for step in range(3000))
    chances = Counter({(0,): 1 / 9, (1,): 1 / 9, (2,): 1 / 9, (0, 1, 2): 1 / 3})
    for anchor, other, third in itertools.permutations(range(3)):
        weights = [np.exp((1 - cosine(embeddings[anchor], embeddings[i]).item()) / 0.8) for i in (other, third)]
        chances[tuple(sorted((anchor, other)))] += weights[0] / sum(weights) / 9
    assert_drawn_with(Counter(tuple(draw.tolist()) for draw in draws), chances)
    assert diverse_channels(embeddings, torch.tensor([0]), 2, torch.zeros(3), 1e-4).tolist() == [0, 2]


def test_masking_hides_patches_or_channels_or_both_with_the_stated_chances(sources):
    job, _ = build(sources[:1], "chamaevit", "masking={patch_chance: 0.4, channel_chance: 0.3, ratio: 0.75}")
    counts = Counter(
        (len(plan.shown), plan.shown_patches) for plan in (job.batches.plan(step, 0) for step in range(3000))
    )
    assert_drawn_with(counts, {(shown, patches): 0.1 for shown in (1, 2, 3) for patches in (4, 16)} | {(3, 4): 0.5})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", ["channelvit mix.strength=1", "chamaevit dcvit", "dichavit chammi", "jumpcp distort.pad=2"]
)
def test_accumulation_changes_nothing(sources, settings):
    def gradients(accumulate):
        job, trainer = build(sources, *settings.split(), "precision=fp64", "group_size=2", f"accumulate={accumulate}")
        losses = [trainer(job.batches(step), step)["loss"] for step in range(3)]
        return losses, trainer.optimizer.state()

    torch.testing.assert_close(gradients(4), gradients(1), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_changing_channel_counts_cause_no_steady_recompiling(sources):
    job, trainer = build(sources[2:], "dcvit", "model.depth=2", "encoder.layers=[1]", "batch_size=2", compiled=True)
    counts = {step: len(job.batches.plan(step, 0).channels) for step in range(100)}
    first = list({count: step for step, count in counts.items() if count <= 3}.values())
    torch.compiler.reset()
    stats = torch._dynamo.utils.counters["stats"]
    graphs = [stats["unique_graphs"]]
    with torch.compiler.set_stance(force_backend="aot_eager"):  # graphs are counted before any backend runs
        for steps in (first, {count: step for step, count in counts.items()}.values()):
            for step in steps:
                trainer(job.batches(step), step)
            graphs.append(stats["unique_graphs"])
    assert graphs[0] < graphs[1] == graphs[2]


def test_held_out_rows_are_never_trained_on_and_labels_follow_their_images(tmp_path):
    images = np.arange(30, dtype=np.uint8)[:, None, None, None] + np.zeros((1, 1, 4, 4), np.uint8)
    source = pack_arrays(tmp_path / "set", images, label=["abc"[number % 3] for number in range(30)])
    job, _ = build([source], "batch_size=48", "data.normalize=dataset")
    ((batch,),) = job.batches(0)
    (channel,) = source.manifest.channels
    seen = (batch.planes[:, 0, 0, 0] * channel.std + channel.mean).round().long()
    assert (
        set(seen.tolist()) == set(range(30)) - set(job.validation[0]["row"].to_pylist())
        and len(set(seen.tolist())) == 24
    )
    assert torch.equal(batch.targets, seen % 3)


def test_balancing_gives_each_class_an_equal_part_of_the_loss(tmp_path):
    source = pack_arrays(tmp_path / "set", np.zeros((8, 1, 4, 4), np.uint8), label="aaaaaabb")
    job, _ = build([source], "keep=last", "loss.balance=true")
    layer = job.objective.model.classifier.layers[0]
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([0.9, 0.1]).log()
    assert job.objective(job.batches(0)[0])[0].item() == pytest.approx(-(np.log(0.9) + np.log(0.1)) / 2)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_loss_of_mixed_images_is_that_of_their_mixed_labels(sources, multi_label):
    job, _ = build(sources[:1], "mix.strength=1", f"classifier.multi_label={multi_label}")
    (batch,) = job.batches(0)[0]
    own, shares = batch.targets if multi_label else F.one_hot(batch.targets, 2), batch.mixes.shares[:, None]
    goals, logits = (1 - shares) * own + shares * own[batch.mixes.partners], torch.randn(8, 2).double()
    expected = (F.binary_cross_entropy_with_logits if multi_label else F.cross_entropy)(logits, goals)
    assert (goals % 1).max() > 0.1 and job.objective._task_loss(logits, batch).item() == pytest.approx(expected.item())


def distorted(size=24, **settings):
    config, images = DistortConfig(**{"slide": 0, **settings}), torch.randn(12, 2, size, size).double()
    drawn = draw_distortions(np.random.default_rng(0), np.full((12, 2), -3.0), size, config)
    return images.numpy(), drawn, distort(images, drawn, config).numpy()


def test_padding_shifts_in_stored_zeros():
    images, drawn, actual = distorted(pad=5)
    assert drawn.shift.min() < 0 < drawn.shift.max()
    for image, (right, down), result in zip(images, drawn.shift.tolist(), actual, strict=True):
        np.testing.assert_allclose(result, ndimage.shift(image, (0, down, right), order=0, cval=-3), atol=1e-12)


def test_sliding_moves_whole_pixels_and_mirrors_the_border():
    images, drawn, actual = distorted(slide=1 / 8)
    assert set(drawn.slide.flatten().tolist()) == set(range(-3, 4))
    for image, (right, down), result in zip(images, drawn.slide.tolist(), actual, strict=True):
        np.testing.assert_array_equal(result, ndimage.shift(image, (0, down, right), order=0, mode="mirror"))


def test_rotations_match_scipy():
    images, drawn, actual = distorted(rotate=1)
    for image, matrix, result in zip(images, drawn.matrix.numpy(), actual, strict=True):
        if np.linalg.det(matrix) < 0:
            expected = image[:, :, ::-1] if matrix[0, 0] < 0 else image[:, ::-1]
        else:
            angle = np.degrees(np.arctan2(matrix[1, 0], matrix[0, 0]))
            expected = ndimage.rotate(image, angle, axes=(2, 1), reshape=False, order=1, mode="mirror")
        np.testing.assert_allclose(result, expected, atol=1e-9)


def test_the_warp_is_scipys_thin_plate_spline():
    images, drawn, actual = distorted(warp=1)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 24)] * 2), axis=-1).reshape(-1, 2)
    moves = RBFInterpolator(control_points(), np.vstack([drawn.warp[0], np.zeros((4, 2))]))(grid)
    expected = ndimage.map_coordinates(images[0, 1], ((grid + moves + 1) * 11.5).T[::-1], order=1, mode="mirror")
    np.testing.assert_allclose(actual[0, 1].flatten(), expected, atol=1e-9)


def test_defocus_is_a_softened_disk_and_holes_are_stored_zeros():
    images, drawn, actual = distorted(defocus=0.7)
    assert set(drawn.defocus[:, 0].tolist()) == {0, 1, 2, 3}
    for image, (radius, sigma), result in zip(images, drawn.defocus.tolist(), actual, strict=True):
        kernel = ndimage.gaussian_filter(
            1.0 * (np.hypot(*np.mgrid[-4:5, -4:5]) <= radius), sigma, mode="constant", radius=8
        )
        np.testing.assert_allclose(
            result, ndimage.convolve(image, kernel[None] / kernel.sum(), mode="mirror"), atol=1e-9
        )
    images, drawn, actual = distorted(size=40, holes=0.5)
    for image, holes in zip(images, drawn.holes.tolist(), strict=True):
        for top, left in holes:
            image[:, top : top + 10, left : left + 10] = -3
    assert np.array_equal(actual, images) and 0 < (actual == -3).any(axis=(1, 2, 3)).sum() < 12


def test_views_of_a_wide_image_are_squares_from_all_over_it(tmp_path):
    source = pack_arrays(tmp_path / "wide", np.zeros((2, 1, 30, 60), np.uint8), label="ab")
    job, _ = build([source], "keep=last", "batch_size=200", "data.fit=crop")
    _, left, height, width = job.batches(0)[0][0].views.boxes[:, 0].T
    assert {*height.tolist(), *width.tolist()} == {30} and left.min() < 3 and left.max() > 27


def test_default_views_hold_the_pixels_that_evaluation_sees(tmp_path):
    images = np.random.default_rng(0).integers(0, 4000, (2, 1, 16, 16)).astype(np.uint16)
    job, _ = build([pack_arrays(tmp_path / "noise", images, label="ab")], "keep=last")
    (batch,) = job.batches(0)[0]
    for view, plane in zip(job.objective._inputs(batch)[0], batch.planes, strict=True):
        assert (view.flatten()[:, None] - plane.flatten()).abs().amin(dim=1).max() < 1e-6
