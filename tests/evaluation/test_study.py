"""eval/study, on synthetic sets with micro models."""

import json
import re

import pytest
from support import BASICS, MODEL, pack_stripes

import icvit
from eval.study import __main__ as study
from eval.study import plan


@pytest.mark.slow
def test_the_study_fills_its_page_chooses_on_validation_and_resumes(pretrained, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        pack_stripes(tmp_path / name, ["dna", "actin"], "uint16", (16, 16), seed=seed)
    kept = [plan.BASELINE, plan.DEFAULT, "tiny, seed 1"]
    encoders = {name: plan.ENCODERS[name] for name in kept} | {plan.CONTINUED: (str(pretrained), [])}
    architectures = {name: plan.ARCHITECTURES[name] for name in ("DC-ViT", "DC-ViT, shared masks")}
    for name, value in {"ENCODERS": encoders, "ARCHITECTURES": architectures, "SEEDS": (0, 1)}.items():
        monkeypatch.setattr(plan, name, value)
    monkeypatch.setattr(plan, "GPU_ENCODERS", {})
    monkeypatch.setattr(plan, "TRIALS", plan.TRIALS[:1])
    page, out = tmp_path / "results.md", tmp_path / "study"
    page.write_text("Prose.\n<!-- final -->\nold\n<!-- end -->\nMore prose.\n")
    places = ["--aside", tmp_path / "b", "--out", out, "--page", page, "--jobs", 1]
    words = list(map(str, [tmp_path / "a", *places, "--set", *MODEL, *BASICS, "model.depth=4"]))
    monkeypatch.setattr(plan, "FEATURES", {"cls": plan.FEATURES["cls"]})
    study.main(words)

    text = page.read_text()
    assert text.startswith("Prose.") and "More prose." in text and "old" not in text
    assert page.with_suffix(".png").stat().st_size > 10_000
    (knn,) = icvit.evaluate("knn", weights=out / "tiny-seed-0", data=tmp_path / "a")
    assert f"**{100 * knn['accuracy']:.1f}**" in re.search(r"\| tiny, seed 0 \|.*?\|(.*?)\|", text)[1]

    # A resumed study trains nothing, and its choice follows the validation scores alone.
    file = next(out.glob("DC-ViT-shared-masks-pretrained-*.json"))
    known = json.loads(file.read_text())
    next(iter(known.values())).update(val={"a": 2.0}, test={"a": 0.0})
    file.write_text(json.dumps(known))
    trained, finetune = [], icvit.finetune
    monkeypatch.setattr(icvit, "pretrain", None, raising=False)
    monkeypatch.setattr(icvit, "finetune", lambda *a, **k: trained.append(finetune(*a, **k)), raising=False)
    study.main(words)
    assert re.search(r"shared masks, pretrained, rate [\d.]+, long", page.read_text()) and len(trained) <= 1
