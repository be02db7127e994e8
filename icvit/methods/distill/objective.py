"""Student and teacher see the same view, and a linear layer predicts the teacher's feature at each place."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.data.augment.canvas import Oversized, render_batch
from icvit.data.augment.drop_path import draw_kept, drop_rates
from icvit.data.augment.views import Views
from icvit.data.loader import concatenate
from icvit.distributed import BatchLayout
from icvit.errors import require
from icvit.hardware import weight_dtype, widen
from icvit.inference.encoders.base import Encoder
from icvit.methods.distill.config import DistillConfig
from icvit.methods.distill.teacher import patch_features
from icvit.methods.planes import PlaneReader, SubBatch
from icvit.methods.pretraining import BackboneAndHead
from icvit.models.vit import ViT


class DistillBatch(NamedTuple):
    planes: Tensor  # (B, 1, H, W), standardised
    oversized: list[Oversized]
    views: Views
    kept: list[Tensor | None]


@dataclass
class DistillBatches:
    """Called with a step, gives this process's micro-batches."""

    read: PlaneReader
    layout: BatchLayout
    config: DistillConfig

    def __call__(self, step: int) -> list[DistillBatch]:
        return [self._micro_batch(self.read(step, numbers)) for numbers in self.layout.sub_batches(step)]

    def _micro_batch(self, parts: list[SubBatch]) -> DistillBatch:
        config = self.config
        views = concatenate([part.views(config.area, [0], config.augment, of_aspect=1) for part in parts])
        rates = drop_rates(config.drop_path, config.model.depth, uniform=True)
        kept = draw_kept([part.rng for part in parts], self.layout.group_size, rates)
        return DistillBatch(*self.read.canvas(parts), views, kept)


class DistillObjective(BackboneAndHead):
    config: DistillConfig
    teacher_digest: Tensor

    def __init__(self, config: DistillConfig, backbone: ViT, teacher: Encoder) -> None:
        super().__init__(config, backbone)
        self.teacher = teacher  # no module, so checkpoints and FSDP leave its weights alone
        blank = torch.zeros(
            1, 1, teacher.size, teacher.size, device=teacher.device, dtype=weight_dtype(teacher.precision)
        )
        _, rows, _, width = teacher.compute(lambda: {"grid": patch_features(teacher, blank)}, 1)["grid"].shape
        self.side = min(rows, config.model.image_size // config.model.patch_size)
        require(
            (config.group_size or 1) * self.side**2 > 1,  # or every z-score is 0
            "A sub-batch has one feature of the teacher, which leaves nothing to learn. Raise batch_size or the sizes.",
        )
        self.predict = nn.Linear(config.model.width, width)
        digest = hashlib.sha256(ascii((teacher.fingerprint, teacher.size)).encode()).digest()
        self.register_buffer("teacher_digest", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(DistillObjective._require_same_teacher)

    def _require_same_teacher(self, saved: dict[str, Tensor], *_: Any) -> None:
        require(
            saved["teacher_digest"].equal(self.teacher_digest),
            f"{self.config.teacher} has changed since this run started. Restore it, or use another --out.",
        )

    def forward(self, batch: DistillBatch) -> tuple[Tensor, dict[str, Tensor]]:
        students, teachers = (
            render_batch(batch.planes, batch.oversized, batch.views, size, self.predict.weight.dtype)[:, 0]
            for size in (self.config.model.image_size, self.teacher.size)
        )
        patches = self.backbone(students, kept=batch.kept)[:, 0, self.backbone.leading :]
        self.watch(patches.detach().mean(dim=1))
        predicted = widen(self.predict(averaged_to(self.side, patches)))
        taught = widen(averaged_to(self.side, patch_features(self.teacher, teachers).flatten(1, 2)))
        # Z-scores suit any teacher. They are of a sub-batch, so that the number of processes changes nothing.
        taught = taught.reshape(-1, (self.config.group_size or 1) * self.side**2, taught.shape[2]).mT
        return F.mse_loss(predicted, F.layer_norm(taught, taught.shape[2:]).mT.reshape_as(predicted)), {}


def averaged_to(side: int, tokens: Tensor) -> Tensor:
    """A square grid (B, N, D) -> (B, side², D). As a product, whose gradient a GPU adds up in a fixed order."""
    count = tokens.shape[1]
    if count == side**2:
        return tokens
    places = torch.eye(count, dtype=tokens.dtype, device=tokens.device).unflatten(1, (math.isqrt(count), -1))
    return F.adaptive_avg_pool2d(places, side).flatten(1).T @ tokens
