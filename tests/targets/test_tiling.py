"""Blending windows into one map."""

import itertools

import numpy as np
import pytest
import torch

from icvit.inference.maps import class_values
from icvit.inference.tiling import Scene, blend, starts


def stitched(scenes, forward, size=16, batch_size=5, overlap=0.25):
    strips = blend(scenes, lambda windows: forward(torch.from_numpy(np.stack(windows))), size, batch_size, overlap)
    each = [list(parts) for _, parts in itertools.groupby(strips, key=lambda strip: strip.scene)]
    return [torch.cat([strip.values for strip in parts], dim=1) for parts in each]


@pytest.mark.parametrize("seed", range(8))
def test_a_model_of_single_pixels_gives_its_own_map_at_any_size(seed):
    rng = np.random.default_rng(seed)
    images = [rng.normal(size=(2, *rng.integers(1, 70, 2))).astype(np.float32) for _ in range(4)]
    reads = []

    def scene(image):
        def read(rows):
            reads.append(rows.stop - rows.start)
            return image[:, rows]

        return Scene(*image.shape[1:], read, block=int(rng.choice([1, 8, 32])))

    maps = stitched(map(scene, images), lambda x: x.nan_to_num() ** 3, 16, seed + 1, rng.choice([0, 0.25, 0.6]))
    for image, found in zip(images, maps, strict=True):
        torch.testing.assert_close(found, torch.from_numpy(image) ** 3)
    assert sum(reads) == sum(image.shape[1] for image in images)


def test_windows_that_disagree_leave_no_seams():
    """Each window answers with a constant of its own, from 0 to 1: the worst that neighbours can differ by."""

    def steepest(overlap):
        (found,) = stitched(
            [Scene.of(np.ones((1, 150, 205)))], lambda x: x * torch.rand(len(x), 1, 1, 1).round(), 64, 5, overlap
        )
        assert found.max() - found.min() > 0.99
        return max(found.diff(dim=axis).abs().max() for axis in (1, 2))

    assert steepest(0) > 0.49
    assert steepest(0.25) < 1.01 / 16  # the step is spread evenly over the 16 pixels that two windows share


def test_what_a_model_gets_wrong_at_a_windows_edge_hardly_shows():
    def blurred(planes):
        return torch.nn.functional.avg_pool2d(planes, 3, 1, 1)  # padded with zeros

    (found,) = stitched([Scene.of(np.ones((1, 200, 200)))], blurred, 64)
    assert (found[:, 1:-1, 1:-1] - 1).abs().max() < 0.03  # against a third, at the edge of a lone window


def test_empty_windows_are_not_computed_and_missing_pixels_are_marked():
    image, given = np.zeros((2, 100, 40), np.uint8), []
    image[0, 70:75, :3], image[1, 72:80, 1:5] = 1, 2

    def forward(windows):
        given.extend(windows)
        return torch.zeros(len(windows), 1, 16, 16)

    strips = list(blend([Scene.of(image, nodata=0)], forward, 16, 4, 0.25))
    assert np.array_equal(np.concatenate([strip.missing for strip in strips]), ~image.any(axis=0))
    assert len(given) == sum(top < 80 and top + 16 > 70 for top in starts(100, 16, 0.25))


@pytest.mark.parametrize(
    ("names", "nodata", "expected", "dtype"),
    [
        (["1", "2"], 0, 0, "uint8"),
        (["0", "1"], 0, 255, "uint8"),
        (["0", "255"], None, 65535, "uint16"),
        (["0", "1"], -9999.0, -9999, "int16"),
        (["0", "1"], 65535, 65535, "uint16"),
        (["0", "1"], -3.4e38, 255, "uint8"),
    ],
)
def test_a_map_keeps_the_images_nodata_unless_it_cannot(names, nodata, expected, dtype):
    values, marker = class_values(names, nodata)
    assert values.tolist() == [*map(int, names), expected] and marker == expected and values.dtype == dtype
