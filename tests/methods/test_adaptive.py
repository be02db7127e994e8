import numpy as np
import pytest
from support import BASICS, MODEL, pack_arrays

from icvit import config as configs
from icvit.commands.train import dry_run, pretrain
from icvit.errors import UserError
from icvit.methods.dino.config import PretrainConfig, adaptive_defaults


def source_of(folder, *shape, count=4):
    return pack_arrays(folder, np.zeros((count, 1, *shape), np.uint8), label=["a", "b"] * (count // 2)).address


@pytest.mark.parametrize(
    ("shape", "words", "expected"),
    [
        ((512, 700), "", (224, 16)),
        ((130, 200), "", (192, 16)),
        ((130, 200), "data.fit=crop", (128, 16)),
        ((66, 66), "", (64, 8)),
        ((32, 32), "", (32, 4)),
        ((3, 3), "", (8, 4)),
        ((512, 700), "tiny", (64, 8)),
        ((64, 64), "vit-s14", (70, 14)),
        ((64, 64), "model.image_size=200", (200, 8)),
        ((64, 64), "adapt=false", (224, 16)),
    ],
)
def test_crop_and_patch_size_follow_the_images(tmp_path, shape, words, expected):
    data = source_of(tmp_path / "data", *shape)
    for job, more in (("pretrain", []), ("finetune", ["keep=last", "model.depth=1"])):
        model = dry_run(job, *words.split(), *more, data=data, out=tmp_path / "run").config.model
        assert (model.image_size, model.patch_size) == expected


@pytest.mark.parametrize(("words", "steps"), [("", 2500), ("epochs=16", 2), ("steps=7", 7), ("adapt=false", 7)])
def test_finetuning_on_few_images_runs_long_enough_unless_told(tmp_path, words, steps):
    data = source_of(tmp_path / "data", 16, 16)
    assert (
        dry_run("finetune", *MODEL, "keep=last", *words.split(), data=data, out=tmp_path / "run").config.steps == steps
    )


@pytest.mark.parametrize(("words", "mixes"), [("", True), ("epochs=50", False), ("so2sat", False)])
def test_finetuning_mixes_images_only_where_it_sees_them_often(tmp_path, words, mixes):
    data = source_of(tmp_path / "data", 16, 16)
    config = dry_run("finetune", *MODEL, "keep=last", *words.split(), data=data, out=tmp_path / "run").config
    assert bool(config.mix.strength) == mixes


def test_the_source_with_most_images_decides_the_size(tmp_path):
    data = [source_of(tmp_path / "few", 200, 200), source_of(tmp_path / "many", 48, 48, count=6)]
    assert dry_run("pretrain", data=data, out=tmp_path / "run").config.model.image_size == 48


def test_a_long_run_on_many_large_images_gets_dinov2s_settings():
    config = PretrainConfig(steps=125_000, batch_size=1024)
    values = adaptive_defaults(config, planes=10**7, continued=False)
    assert values == {key: configs.flatten(config)[key] for key in values}


def test_any_budget_gives_valid_settings_and_a_longer_one_a_slower_teacher_and_more_prototypes():
    rng = np.random.default_rng(0)
    for _ in range(40):
        planes, batch_size = int(10 ** rng.uniform(0, 8)), 2 ** int(rng.integers(1, 11))
        configs_ = [PretrainConfig(steps=int(n), batch_size=batch_size) for n in np.sort(10 ** rng.uniform(-1, 6, 2))]
        short, long = (adaptive_defaults(config, planes, continued=False) for config in configs_)
        assert all(short[key] <= long[key] for key in ("teacher.momentum", "teacher.temperature", "head.prototypes"))
        assert short["optimizer.warmup"] >= long["optimizer.warmup"]
        assert configs.build(PretrainConfig, short).head.prototypes <= max(1024, planes)


@pytest.mark.parametrize("preset", ["dino-paper", "ibot-paper", "dinov2-paper"])
def test_the_papers_presets_never_adapt(data, tmp_path, preset):
    request, published = (
        dry_run("pretrain", preset, data=data, out=tmp_path / "run"),
        configs.load(PretrainConfig, [preset]),
    )
    published.head_warmup = 0
    published.resolve(sum(source.count("train") for source in request.sources))
    assert request.config == published
    assert (published.optimizer.kind, published.data.normalize) == ("adamw", "dataset")


def test_adapted_values_are_printed_saved_overridable_and_fixed_for_a_resume(data, tmp_path, capsys):
    words, run = [*MODEL, *BASICS, "eval_every=0", "head.hidden=8"], tmp_path / "run"
    pretrain(*words, data=data, out=run)
    printed, saved = capsys.readouterr().err, configs.load(PretrainConfig, [str(run / "config.yaml")])
    assert "head.prototypes=1024" in printed and "head.hidden" not in printed
    assert (saved.head.prototypes, saved.head.hidden) == (1024, 8)
    assert dry_run("pretrain", *words, "head.prototypes=1024", data=data, out=run).config == saved
    with pytest.raises(UserError, match=r"head\.prototypes: 1024 -> 65536"):
        dry_run("pretrain", *words, "head.prototypes=65536", data=data, out=run)
