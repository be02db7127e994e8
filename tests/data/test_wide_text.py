"""Sets with over 2 GiB of text in a column, stood in for by a limit of 0."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BASICS, MODEL, pack_stripes

import icvit


@pytest.mark.slow
def test_every_command_takes_large_strings(pretrained, tmp_path, monkeypatch):
    def outcomes(folder):
        source = pack_stripes(folder / "cells", ["dna", "actin", "er"], "uint16", (16, 16))
        data, raw = source.address, folder / "cells-raw"
        for count in (30, 40):
            rows = [f"{number}.npy,{'ab'[number % 2]},p{number % 3},A{number}\n" for number in range(count)]
            (raw / "more.csv").write_text("".join(["path,label,plate,well\n", *rows]))
            grown = icvit.shards(
                raw / "more.csv", folder / "grown", axes="CYX", split="60,0,40", append=True, workers=0
            )
        run = icvit.finetune(*MODEL, *BASICS, data=grown.address, out=folder / "run")
        return source.table()["id"].type, [
            grown.table().to_pylist(),
            icvit.inspect(data)["sources"][0]["classes"],
            icvit.ShardDataset(data, "val")[3]["id"],
            icvit.evaluate("accuracy", weights=run, data=grown.address)[0]["accuracy"],
            icvit.evaluate("knn", "folds=2", "group=well,label", weights=pretrained, data=data)[0]["accuracy"],
            pq.read_table(icvit.embed(weights=pretrained, data=data, out=folder / "table.parquet")).to_pylist(),
        ]

    narrow = outcomes(tmp_path / "narrow")
    monkeypatch.setattr("icvit.data.shards.NARROW_TEXT_BYTES", 0)
    wide = outcomes(tmp_path / "wide")
    assert (narrow[0], wide[0]) == (pa.string(), pa.large_string())
    assert narrow[1] == wide[1]
