"""Small steps of each recipe, on any device."""

import torch
from support import BASICS, MICRO, MODEL

from icvit import config as configs
from icvit.data.loader import stream
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.dino.method import Dino
from icvit.methods.dino.objective import DinoObjective
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.method import Supervised
from icvit.models.vit import ViT
from icvit.training.trainer import Trainer


def build(sources, recipe, device, precision, compiled=False):
    """A trainer, and what makes its batches."""
    job, *words = (word.replace(":", ": ") for word in recipe.split())
    torch.manual_seed(0)
    if job == "pretrain":
        config = configs.load(PretrainConfig, [*MICRO, *words, f"precision={precision}"])
        config.resolve(0)
        task = DinoObjective(config, ViT(config.model))
        batches = Dino(config, sources, None, torch.device("cpu")).batches
    else:
        config = configs.load(FinetuneConfig, [*MODEL, *BASICS, *words, f"precision={precision}"])
        config.resolve(1)
        finetuning = Supervised(config, sources, None, torch.device("cpu"))
        task, batches = finetuning.objective, finetuning.batches
    return Trainer(task, config, torch.device(device), compiled), batches


def take_steps(trainer, batches, count):
    """What each step logs."""
    return [trainer(batch, step) for step, batch in enumerate(stream(batches, range(count), 0, trainer.device))]
