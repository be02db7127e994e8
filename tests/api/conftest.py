import numpy as np
import pytest
import torch
from support import BASICS, MODEL

import icvit
from icvit.models.config import ViTConfig
from icvit.models.vit import ViT
from icvit.weights.description import Description, TrainedSource
from icvit.weights.store import Weights


@pytest.fixture(scope="session")
def dcvit(data, tmp_path_factory):
    """A DC-ViT with DAG, finetuned on two sources."""
    settings = [*MODEL, *BASICS, "optimizer.lr=0.03", "keep=last", "encoder.alpha_per_source=true"]
    return icvit.finetune("dcvit", *settings, data=data[:2], out=tmp_path_factory.mktemp("runs") / "dcvit")


@pytest.fixture(scope="session")
def mcvit(data, tmp_path_factory):
    settings = [*MODEL, *BASICS, "optimizer.lr=0.03", "keep=last"]
    return icvit.finetune(*settings, data=data[:1], out=tmp_path_factory.mktemp("runs") / "mcvit")


@pytest.fixture
def scramble():
    """Moves every parameter far from its start, where a swapped norm or a lost bias would change nothing."""

    @torch.no_grad()
    def apply(model):
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        return model.eval()

    return apply


@pytest.fixture
def backbone_with(sources, scramble, tmp_path):
    """Saves a random backbone with these settings, and returns its folder."""

    def save(**settings):
        config = ViTConfig(**{"width": 24, "depth": 2, "heads": 3, "patch_size": 4, "image_size": 16} | settings)
        description = Description(config, sources=[TrainedSource.of(sources[0])])
        Weights("random", description, scramble(ViT(config)).state_dict()).save(tmp_path / "backbone")
        return tmp_path / "backbone"

    return save


@pytest.fixture
def raw():
    """Images like those of the source `cells`, at the models' size."""
    return np.random.default_rng(0).integers(20, 170, (3, 3, 16, 16)).astype(np.uint16)
