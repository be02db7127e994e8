"""`method=simdino`: DINOv2 with cosines and a coding rate in place of prototypes (Wu et al., arXiv 2502.10385)."""

from dataclasses import dataclass, field

import torch
from einops import rearrange
from torch import Tensor

from icvit import config as configs
from icvit.errors import require
from icvit.methods.adaptive import Values
from icvit.methods.dino.config import GLOBAL_CROPS, LossConfig, PretrainConfig
from icvit.methods.dino.heads import Projector
from icvit.methods.dino.method import Dino
from icvit.methods.dino.self_distillation import DistillationBatch, Kind, Rows, SelfDistillation, Tokens
from icvit.methods.multiview.losses import scaled_coding_rate
from icvit.models.vit import ViT
from icvit.ranges import NonNegative, Positive
from icvit.training.objective import Objective
from icvit.training.request import RunRequest

OF_PROTOTYPES = (
    *("head.prototypes", "head.learn_gain", "head.freeze", "teacher.temperature", "teacher.temperature_warmup"),
    *("loss.targets", "loss.centre_momentum", "loss.student_temperature"),
)


@dataclass
class SimLossConfig(LossConfig):
    koleo: NonNegative = 0.0
    coding_rate: Positive = 1.0  # weighs the coding rate of the student's global cls tokens


@dataclass
class SimDinoConfig(PretrainConfig):
    loss: SimLossConfig = field(default_factory=SimLossConfig)

    def resolve(self, train_rows: int) -> None:
        super().resolve(train_rows)
        values, defaults = configs.flatten(self), configs.flatten(SimDinoConfig())
        unused = [key for key in OF_PROTOTYPES if values[key] != defaults[key]]
        require(not unused, f"method=simdino has no prototypes. Leave out {', '.join(unused)}, or use method=dino.")
        self.require_pairs()

    def head_weights(self) -> int:
        return super().head_weights() - self.head.bottleneck * self.head.prototypes


class SimDinoObjective(SelfDistillation[Tensor]):
    head = Projector

    def targets(self, projected: list[Tokens], rows: list[Rows]) -> list[Tokens]:
        return projected

    def losses(self, projected: Tokens, batch: DistillationBatch[Tensor]) -> dict[str, Tensor]:
        def distance(kind: Kind) -> Tensor:
            distances = 1 - projected[kind] @ batch.targets[kind].mT  # half of the squared one, between unit vectors
            return (distances * self.pairs_of(kind)).sum(dim=(1, 2)) @ batch.rows.weights[kind]

        whole = rearrange(projected["cls"][:, :GLOBAL_CROPS], "(g n) v d -> g v n d", n=self.config.group_size)
        with torch.autocast(whole.device.type, enabled=False):
            return {"coding_rate": -scaled_coding_rate(whole), **{str(kind): distance(kind) for kind in projected}}


class SimDino(Dino):
    name, schema = "simdino", SimDinoConfig

    @classmethod
    def adaptive_defaults(cls, config: PretrainConfig, request: RunRequest[PretrainConfig]) -> Values:
        return {
            key: value for key, value in super().adaptive_defaults(config, request).items() if key not in OF_PROTOTYPES
        }

    def named_objective(self, backbone: ViT) -> tuple[str, Objective]:
        return "SimDINOv2" if self.config.loss.patch else "SimDINO", SimDinoObjective(self.config, backbone)
