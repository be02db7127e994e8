from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from support import MICRO, pack_arrays

from icvit import config as configs
from icvit.data import storage
from icvit.data.loader import TrainingSamples, stream
from icvit.data.order import SampleOrder
from icvit.errors import UserError
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.dino.method import Dino


def batches_of(sources, *settings):
    config = configs.load(PretrainConfig, [*MICRO, *settings])
    config.resolve(0)
    return Dino(config, sources, None, torch.device("cpu")).batches


def listed(*shards):
    """A source of which only the manifest exists."""
    return SimpleNamespace(manifest=SimpleNamespace(shards=[SimpleNamespace(split=s, samples=n) for s, n in shards]))


SOURCES = [
    listed(*[("train", n) for n in range(3, 14)], ("test", 9)),
    listed(("val", 4), ("train", 7)),
    listed(("train", 1)),
]
SHARES = np.array([0.62, 0.35, 0.03])


def test_each_pass_sees_every_train_sample_once_in_a_new_order():
    drawn = SampleOrder(SOURCES, SHARES, seed=0).between(0, 600)
    for number, source in enumerate(SOURCES[:2]):
        shards = enumerate(source.manifest.shards)
        train = [(number, index, slot) for index, s in shards if s.split == "train" for slot in range(s.samples)]
        own = [sample for sample in drawn if sample.source == number]
        first, second = own[: len(train)], own[len(train) : 2 * len(train)]
        assert sorted(first) == sorted(second) == train and first != second


def test_any_stretch_of_a_run_is_found_directly_and_has_the_stated_shares():
    whole, rng = SampleOrder(SOURCES, SHARES, seed=0).between(0, 2000), np.random.default_rng(0)
    for start, stop in np.sort(rng.integers(0, 2000, (50, 2))):
        assert SampleOrder(SOURCES, SHARES, seed=0).between(start, stop) == whole[start:stop]
    far = SampleOrder(SOURCES, SHARES, seed=0).between(10**11, 10**11 + 1000)
    np.testing.assert_allclose(np.bincount([sample.source for sample in far]), SHARES * 1000, atol=2)
    assert SampleOrder(SOURCES, SHARES, seed=1).between(0, 2000) != whole


@pytest.mark.parametrize(
    ("settings", "shares"), [([], [24, 12, 18]), (["data.weights={cells: 1, radar: 6, bands: 3}"], [1, 6, 3])]
)
def test_sources_follow_their_weights_and_channels_are_uniform(sources, settings, shares):
    batches = batches_of(sources, "dino", "batch_size=3000", *settings)
    (batch,) = batches(0)
    np.testing.assert_allclose(batch.sources.bincount() / 3000, np.array(shares) / sum(shares), atol=1e-3)
    for number, source in enumerate(sources):
        counts = batch.channels[batch.sources == number, 0].bincount()
        assert len(counts) == len(source.channel_names) and stats.chisquare(counts).pvalue > 1e-3


def test_an_image_gets_a_new_channel_at_each_visit(tmp_path):
    source = pack_arrays(tmp_path / "one", [np.arange(4 * 64, dtype=np.uint8).reshape(4, 8, 8)])
    channels = torch.cat([batches_of([source], "dino", "batch_size=400")(step)[0].channels[:, 0] for step in range(2)])
    assert stats.chisquare((channels[1:] * 4 + channels[:-1]).bincount(minlength=16)).pvalue > 1e-3


def test_channel_subsets_are_uniform_and_hcs_draws_every_count(sources):
    (batch,) = batches_of(sources[:1], "dino", "batch_size=600", "channels.count=2")(0)
    pairs = Counter(map(tuple, batch.channels.tolist()))
    assert set(pairs) == {(0, 1), (0, 2), (1, 2)} and stats.chisquare(list(pairs.values())).pvalue > 1e-3
    batches = batches_of(sources[:1], "dino", "batch_size=2", "channels.mode=hcs")
    counts = np.bincount([batches(step)[0].planes.shape[1] for step in range(300)])
    assert len(counts) == 4 and stats.chisquare(counts[1:]).pvalue > 1e-3


def test_only_the_drawn_channel_is_read(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(8, 13, 64, 72), dtype=np.uint8)  # too large to share members
    batches, reads, read_range = batches_of([pack_arrays(tmp_path / "bands", images)]), [], storage.read_range
    monkeypatch.setattr(storage, "read_range", lambda *place: reads.append(place[2]) or read_range(*place))
    batches(0)
    assert len(reads) == 8 and max(reads) < 2 * 64 * 72


def test_planes_are_the_z_scores_of_the_drawn_channel_with_nan_at_the_mean(tmp_path):
    image = np.random.default_rng(0).normal([[[-5]], [[4000]]], 3, (2, 9, 11)).astype(np.float32)
    image[:, 0, :2] = np.nan
    (batch,) = batches_of([pack_arrays(tmp_path / "holes", [image])], "data.normalize=dataset")(0)
    scores = (image - np.nanmean(image, (1, 2), keepdims=True)) / np.nanstd(image, (1, 2), keepdims=True)
    np.testing.assert_allclose(batch.planes, np.nan_to_num(scores)[batch.channels], atol=1e-3)


def test_a_huge_image_is_averaged_down_to_a_few_view_sizes(tmp_path):
    image = np.kron(np.random.default_rng(0).normal(size=(1, 32, 40)), np.ones((5, 5))).astype(np.float32)
    samples = TrainingSamples([pack_arrays(tmp_path / "huge", [image])], np.ones(1), "per-image", 0, 1)
    planes, _ = samples.read(samples.sub_batch(0)[0][0], [0], view_size=16)
    np.testing.assert_allclose(planes, ((image - image.mean()) / image.std())[:, ::5, ::5], atol=1e-5)


def test_workers_and_starting_step_change_nothing(sources):
    def tensors(steps, workers):
        leaves = torch.utils._pytree.tree_leaves(
            list(stream(batches_of(sources), steps, workers, torch.device("cpu")))[-2:]
        )
        return [leaf for leaf in leaves if leaf is not None]

    torch.testing.assert_close(tensors(range(3, 5), 2), tensors(range(5), 0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.weights.cell=1", "Did you mean cells"),
        ("data.weights.cells=1", "Add radar, bands"),
        ("channels.count=3", "radar has only 2"),
        ("channels.mode=all", "equally many channels"),
        ("channels.mode=fused", "the same channels"),
        ("batch_size=1", "KoLeo needs a neighbour"),
        ("accumulate=3", "do not split evenly"),
    ],
)
def test_impossible_mixes_are_refused(sources, setting, words):
    with pytest.raises(UserError, match=words):
        batches_of(sources, setting)
