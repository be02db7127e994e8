import json

import pytest
from click.testing import CliRunner

from icvit.cli import program
from icvit.commands import demo
from icvit.errors import UserError


@pytest.mark.slow
def test_the_demo_ends_with_a_report_of_its_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 2)
    monkeypatch.setattr(demo, "IMAGES", 60)
    CliRunner().invoke(program, ["demo", "--out", str(tmp_path)], catch_exceptions=False)
    scores = [json.loads(file.read_bytes()) for file in tmp_path.glob("run/scores/*.json")]
    assert sorted(score["protocol"] for score in scores) == ["knn", "linear"]
    for file in ("report.html", "export/README.md"):
        assert all(f"{score['accuracy']:.1%}" in (tmp_path / file).read_text() for score in scores)


def test_the_demo_keeps_out_of_a_folder_in_use(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match="holds other files"):
        demo.demo(tmp_path)
