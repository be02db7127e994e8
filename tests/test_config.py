from dataclasses import dataclass, field

import pytest

from icvit import config as configs
from icvit.errors import UserError
from icvit.methods.dino.config import PretrainConfig


@dataclass
class Site:
    time: str = ""
    plate: str | None = None
    wells: list[str] = field(default_factory=list)


def load(*words):
    return configs.load(PretrainConfig, words)


def test_presets_merge_left_to_right_and_pairs_come_last():
    config = load("model.depth=5", "tiny", "vit-b16", "dino")
    assert (config.model.width, config.model.depth, config.batch_size, config.loss.patch) == (768, 5, 32, 0)
    assert load("tiny", "ibot") == load("ibot", "tiny")


def test_the_later_of_steps_and_epochs_wins():
    for words, steps in [(["tiny", "epochs=2"], 40), (["epochs=2", "steps=1e4", "batch_size=64"], 10_000)]:
        config = load(*words)
        config.resolve(train_rows=640)
        assert config.steps == steps


def test_a_saved_config_reads_back_unchanged(tmp_path):
    config = load(
        "ibot-paper", "data.weights={plate 1.5: 2, '007': 1, '${x}': 3}", "compile=yes", "optimizer.clip=null"
    )
    config.resolve(train_rows=10_000)
    (tmp_path / "config.yaml").write_text(configs.to_yaml(config))
    assert load(str(tmp_path / "config.yaml")) == config and config.data.weights["007"] == 1


@pytest.mark.parametrize("text", ["12:30:00", "007", "1E5", "1.10", "no", "NA", "${oc.env:HOME}", r"a\${b}", "Zürich"])
def test_text_stays_as_typed(tmp_path, text):
    (tmp_path / "site.yaml").write_text(f"time: {text}\nplate: {text}\nwells:\n  - {text}\n", encoding="utf-8")
    assert configs.load(Site, [str(tmp_path / "site.yaml")]) == Site(text, text, [text])
    assert configs.load(Site, [f"time={text}", f"plate={text}", f"wells={text}"]) == Site(text, text, [text])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "my.yaml").write_bytes(
        "presets: [tiny]\r\n\r\nseed: 3 # é\r\nmodel:\r\n  swiglu: True\r\n".encode(encoding)
    )
    assert load(str(tmp_path / "my.yaml")) == load("tiny", "seed=3", "model.swiglu=true")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tiyn", "Did you mean tiny"),
        ("batchsize=4", "Did you mean batch_size"),
        ("lr=0.1", "Did you mean optimizer.lr"),
        ("model=3", "is a section"),
        ("steps=1.5", "whole number"),
        ("steps=-1", "must be 0 or more"),
        ("batch_size=", "batch_size"),
        ("optimizer.lr=nan", "finite number"),
        ("model.swiglu=2", "choose from true, false"),
        ("precision=fp8", "choose from auto, bf16"),
        ("masks.ratio=[0.1, 0.2, 0.3]", "masks.ratio"),
        ("data.weights.a={b: 1}", "single value"),
        ("model.image_size=100", "Try 96"),
        ("missing.yaml", "does not exist"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(UserError, match=message):
        load(word).resolve(train_rows=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nseed: 2\n", "line 2.*set twice"),
        (b"model:\n\twidth: 3\n", "line 2"),
        (b"# caf\xe9\nseed: 1\n", "UTF-8"),
        (b"- seed\n", "key: value"),
        (b"presets: [bad.yaml]\n", "includes itself"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.yaml.*{message}"):
        load(str(tmp_path / "bad.yaml"))


def test_a_list_may_be_longer_than_a_file_name():
    wells = [f"B{number}" for number in range(200)]
    assert configs.load(Site, [f"wells={','.join(wells)}"]).wells == wells
