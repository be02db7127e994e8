import numpy as np
import pytest

from icvit.data.scaling import standardize
from icvit.data.shards import Channel


def scaled(plane, channel, normalize="dataset"):
    planes = np.array([plane], np.float32)
    (zero,) = standardize(planes, channel and [channel], normalize).zeros
    return planes[0], zero


@pytest.mark.parametrize("mean", [0, -3, 500])
@pytest.mark.parametrize("corner", [1, np.nan])
def test_equal_exposure_takes_out_a_gain_and_nothing_else(mean, corner):
    rng, channel = np.random.default_rng(0), Channel("a", mean, 20, 0, 0)
    plane = rng.normal(mean, 5, (9, 7))
    plane[0, :2] = corner, 0
    expected = (plane * np.sqrt((mean**2 + 20**2) / np.nanmean(plane**2)) - mean) / 20
    for gain in 10 ** rng.uniform(-25, 25, 20):
        actual, zero = scaled(plane * gain, channel, "exposure")
        np.testing.assert_allclose(actual, np.nan_to_num(expected), atol=1e-4)
        assert zero == pytest.approx(actual[0, 1])


@pytest.mark.parametrize("value", [0, 7, np.nan])
@pytest.mark.parametrize(
    "channel", [None, Channel("a", 0, 0, 0, 0), Channel("a", 7, 0, 7, 7), Channel("a", 3, 2, 0, 9)]
)
def test_blank_planes_and_constant_channels_stay_finite(channel, value):
    assert all(np.isfinite(part).all() for part in scaled(np.full((4, 4), value), channel, "exposure"))


def test_a_faint_signal_on_a_high_level_keeps_its_deviation():
    plane = np.random.default_rng(0).poisson(2, (64, 64)) + 60_000
    np.testing.assert_allclose(scaled(plane, None)[0], (plane - plane.mean()) / plane.std(), atol=5e-3)
