"""Small steps of each recipe, on any device."""

import torch
from support import BASICS, MICRO, MODEL

from icvit import config as configs
from icvit.data.loader import stream
from icvit.data.order import source_shares
from icvit.jobs.finetune import Finetuning
from icvit.jobs.pretrain import pretraining_batches
from icvit.models.vit import ViT
from icvit.tasks.distillation import Distillation
from icvit.tasks.distillation_config import PretrainConfig
from icvit.tasks.supervised_config import FinetuneConfig
from icvit.training.stepper import Stepper


def build(sources, recipe, device, precision, compiled=False):
    """A stepper, and what makes its batches."""
    job, *words = (word.replace(":", ": ") for word in recipe.split())
    torch.manual_seed(0)
    if job == "pretrain":
        config = configs.load(PretrainConfig, [*MICRO, *words, f"precision={precision}"])
        config.resolve(0)
        task = Distillation(config, ViT(config.model))
        batches = pretraining_batches(config, sources, source_shares(sources, {}))
    else:
        config = configs.load(FinetuneConfig, [*MODEL, *BASICS, *words, f"precision={precision}"])
        config.resolve(1)
        finetuning = Finetuning(config, sources, None, torch.device("cpu"))
        task, batches = finetuning.task, finetuning.batches
    return Stepper(task, config, torch.device(device), compiled), batches


def take_steps(stepper, batches, count):
    """What each step logs."""
    return [stepper(batch, step) for step, batch in enumerate(stream(batches, range(count), 0, stepper.device))]
