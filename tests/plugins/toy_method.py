"""A method in one file: pretraining by telling how often a plane was turned."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from icvit.data.images import fit_square
from icvit.methods.base import Method
from icvit.methods.config import MethodConfig
from icvit.training.objective import Objective, ParameterRule


@dataclass
class RotationConfig(MethodConfig):
    section = "pretrain"

    turns: int = 4


def batches(samples, layout, config, step):
    def plane(sample):
        planes = torch.from_numpy(samples.read(sample, [0], config.model.image_size)[0])
        return fit_square(planes[None], config.model.image_size, "pad", "bilinear")

    return [
        torch.cat([plane(s) for number in part for s in samples.sub_batch(number)[0]])
        for part in layout.sub_batches(step)
    ]


class RotationObjective(Objective):
    def __init__(self, backbone, turns):
        super().__init__()
        self.backbone, self.head = backbone, torch.nn.Linear(backbone.config.width, turns)

    def rule(self, parameter_name):
        return ParameterRule("all")

    def forward(self, planes):
        turns = range(self.head.out_features)
        logits = self.head(self.backbone(torch.cat([planes.rot90(n, (2, 3)) for n in turns]), wanted=1).flatten(1))
        truth = torch.arange(len(logits), device=logits.device) // len(planes)
        return F.cross_entropy(logits, truth), {"right": (logits.argmax(dim=1) == truth).float().mean()}


class Rotation(Method):
    name, schema, weights_prefix = "rotation", RotationConfig, "backbone."

    def build(self):
        self.batches = partial(batches, self.samples, self.layout, self.config)
        self.objective = RotationObjective(self.backbone(), self.config.turns)
        self.description = self.describe({"objective": "rotation"})
