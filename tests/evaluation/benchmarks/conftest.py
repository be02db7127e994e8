import numpy as np
import pytest
from support import pack_arrays


@pytest.fixture(scope="session")
def noisy(tmp_path_factory):
    """Three classes that overlap, told apart mostly by the channel `x`. Wells cross the splits."""
    rng, kinds = np.random.default_rng(0), np.arange(120) % 3
    levels = kinds[:, None] * [1, 0.3, 0] + rng.normal(0, 0.4, (120, 3))
    images = (levels[..., None, None] + rng.normal(0, 0.3, (120, 3, 16, 16))).astype(np.float32)
    columns = {"label": np.array(list("abc"))[kinds], "well": [f"w{number // 3 % 8}" for number in range(120)]}
    splits = ["train"] * 60 + ["val"] * 21 + ["test"] * 39
    return pack_arrays(tmp_path_factory.mktemp("noisy") / "noisy", images, list("xyz"), split=splits, **columns)
