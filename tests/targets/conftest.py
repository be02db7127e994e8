import pytest
from target_support import TRAINING, discs, pack_fields

import icvit


@pytest.fixture(scope="session")
def fields(tmp_path_factory):
    return pack_fields(tmp_path_factory.mktemp("fields") / "fields")


@pytest.fixture(scope="session")
def segmenter(fields, tmp_path_factory):
    return icvit.finetune(*TRAINING, "steps=80", data=fields.address, out=tmp_path_factory.mktemp("runs") / "segmenter")


@pytest.fixture(scope="session")
def areas(tmp_path_factory):
    return discs(tmp_path_factory.mktemp("areas") / "areas")


@pytest.fixture(scope="session")
def regressor(areas, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "regressor"
    return icvit.finetune(*TRAINING, "steps=150", "batch_size=16", data=areas.address, out=out)
