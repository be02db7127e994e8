"""DINO, iBOT and DINOv2: self-distillation through prototypes, with different loss weights."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from icvit.hardware import matmul_dtype
from icvit.methods.dino import collapse
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.dino.heads import ProjectionHead
from icvit.methods.dino.prototypes import Targets, cross_entropy, mean_logits, sinkhorn_bias
from icvit.methods.dino.self_distillation import DistillationBatch, Kind, Network, Rows, SelfDistillation, Tokens
from icvit.models.vit import ViT
from icvit.training.schedules import ramp


class DinoObjective(SelfDistillation[Targets]):
    head, diagnose = ProjectionHead, staticmethod(collapse.diagnose)
    centres: Tensor
    temperature: Tensor  # the teacher's, in this step

    def __init__(self, config: PretrainConfig, backbone: ViT) -> None:
        super().__init__(config, backbone)
        self.register_buffer("centres", torch.zeros(len(self.kinds), config.head.prototypes))
        self.register_buffer("temperature", torch.ones(()), False)
        self._mean_logits: list[Tensor] = []
        self._latest: Targets | None = None

    def schedule(self, step: int) -> None:
        super().schedule(step)
        teacher = self.config.teacher
        self.temperature.fill_(ramp(*teacher.temperature, step, round(teacher.temperature_warmup * self.steps)))

    def losses(self, projected: Tokens, batch: DistillationBatch[Targets]) -> dict[str, Tensor]:
        prototypes, losses = _prototypes(self.student), dict[str, Tensor]()
        for kind, tokens in projected.items():
            student, weights = tokens / self.config.loss.student_temperature, batch.rows.weights[kind]
            losses[kind] = cross_entropy(student, prototypes[kind], batch.targets[kind], self.pairs_of(kind), weights)
        return losses

    @torch.no_grad()
    def after_step(self, applied: Tensor) -> None:
        super().after_step(applied)
        if self._mean_logits:
            moved = self.centres.lerp(torch.stack(self._mean_logits), 1 - self.config.loss.centre_momentum)
            self.centres.copy_(torch.where(applied, moved, self.centres))

    def report(self) -> dict[str, float]:
        return super().report() | (collapse.measure(self._latest) if self._latest else {})

    def _keep_for_report(self, latest: Targets) -> None:
        """In tensors that stay, as a replayed step assigns nothing."""
        self._latest = self._latest or tree_map(torch.empty_like, latest)
        tree_map(Tensor.copy_, self._latest, latest)

    def targets(self, projected: list[Tokens], rows: list[Rows]) -> list[dict[Kind, Targets]]:
        temperature = self.temperature
        targets: list[dict[Kind, Targets]] = [{} for _ in projected]
        self._mean_logits = []
        for centre, (kind, prototypes) in zip(self.centres, _prototypes(self.teacher).items(), strict=True):
            features = torch.cat([part[kind] for part in projected])
            valid = torch.cat([part.weights[kind] > 0 for part in rows]).repeat_interleave(features.shape[1])
            cast = prototypes.to(matmul_dtype(prototypes))
            if self.config.loss.targets == "sinkhorn":
                bias = sinkhorn_bias(features.flatten(0, 1) / temperature, valid, cast)
            else:
                bias = -centre / temperature
                self._mean_logits.append(mean_logits(features.flatten(0, 1), valid, prototypes))
            for target, part in zip(targets, projected, strict=True):
                target[kind] = Targets(part[kind] / temperature, cast, bias)
        self._keep_for_report(targets[0]["cls"])
        return targets


def _prototypes(network: Network) -> dict[Kind, Tensor]:
    computed = {name: head.prototypes() for name, head in network.heads.items()}  # type: ignore[operator]
    return {kind: computed[name] for kind, name in network.head_of.items()}
