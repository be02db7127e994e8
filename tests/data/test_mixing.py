import numpy as np
import pytest
import torch

from icvit.data.augment.mixing import MixConfig, draw_mixes, mix
from icvit.data.loader import concatenate


@pytest.mark.parametrize("paste", [0, 0.5, 1])
def test_an_image_holds_its_partner_by_the_share_of_the_label_and_nothing_from_other_groups(paste):
    rng, counts = np.random.default_rng(0), [7, 1, 12]
    drawn = concatenate([draw_mixes(rng, count, 10, MixConfig(1, paste)) for count in counts])
    own = torch.eye(20).double()
    mixed = mix(own[:, :, None, None].expand(-1, -1, 10, 10), drawn)  # channel i marks the pixels of image i
    expected = own * (1 - drawn.shares[:, None]) + own[drawn.partners] * drawn.shares[:, None]
    torch.testing.assert_close(mixed.mean(dim=(2, 3)), expected)
    groups = np.repeat(range(3), counts)
    assert (groups[drawn.partners] == groups).all() and (drawn.offsets != 0).sum() == 19
    assert 0.3 < drawn.shares.max() < 0.55
    assert bool(((mixed == 0) | (mixed == 1)).all()) == (paste == 1)
    assert bool((mixed == mixed[..., :1, :1]).all()) == (paste == 0)
