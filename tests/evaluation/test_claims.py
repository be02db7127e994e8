"""eval/claims.py, on synthetic sets with micro models."""

import pytest
from support import BASICS, pack_stripes

import icvit
from eval import claims
from icvit.data.shards import Source


@pytest.mark.slow
def test_every_claim_gets_its_row_from_validation_scores(tmp_path, capsys):
    few = pack_stripes(tmp_path / "few", ["dna", "actin"], "uint16", (16, 16), count=70)
    many = pack_stripes(tmp_path / "many", list("abcde"), "uint8", (16, 16), seed=1)
    small = [*BASICS, "steps=2", "group_size=4", "model={width: 16, depth: 2, heads: 2}"]
    places = ["--few", few.address, "--many", many.address, "--out", str(tmp_path / "out")]
    claims.main([few.address, *places, "--seeds", "0", "--set", *small])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if ", against" in line]
    assert len(rows) == 6
    (result,) = icvit.evaluate("accuracy", weights=tmp_path / "out/few-dcvit-0", data=few.address, split="val")
    assert rows[0][1:3] == ["few, 2 channels", f"{100 * result['accuracy']:.1f}"]
    tenth = Source(str(tmp_path / "out/few-few-labels/few"))
    assert (tenth.count("train"), tenth.count("val"), tenth.count("test")) == (4, few.count("val"), 0)
