import csv
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
from support import ROOT, commands_in

from icvit.cli import program


@pytest.mark.slow
def test_the_manuals_commands_rank_a_treatment_that_brightens_cells_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, treatments = np.random.default_rng(0), ["DMSO"] * 8 + ["bright", "idle", "inert"] * 2
    tifffile.imwrite("mask.tif", np.kron([[1, 2]], np.ones((70, 35))).astype("u2"))
    fields, wells = ["path,mask,plate,well,site"], ["plate,well,treatment"]
    for plate in range(3):
        for well, treatment in enumerate(rng.permutation(treatments), 1):
            means = (100 + 30 * plate) * (rng.normal(1, 0.03, 3) + (treatment == "bright") * np.array([0.5, 0, -0.3]))
            image = rng.poisson(means[:, None, None], (3, 70, 70)).astype("u2")
            tifffile.imwrite(f"{plate}-{well}.tif", image, imagej=True, metadata={"axes": "CYX"})
            fields.append(f"{plate}-{well}.tif,mask.tif,p{plate},A{well:02d},1")
            wells.append(f"p{plate},a{well},{treatment}")
    Path("fields.csv").write_text("\n".join(fields))
    Path("plate_map.csv").write_text("\n".join(wells))
    for words in commands_in(re.search(r"```sh\n(.*?)```", (ROOT / "docs/profiling.md").read_text(), re.DOTALL)[1]):
        program.main(words, "icvit", standalone_mode=False)
    first, *others = csv.DictReader(Path("ranking.csv").read_text().splitlines())
    assert (first["treatment"], first["significant"]) == ("bright", "True") and float(first["map"]) > 0.9
    assert [row["significant"] for row in others] == ["False"] * 2 and 'image/webp">' in Path("wells.html").read_text()
