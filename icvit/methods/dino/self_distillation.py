"""A student on masked and local crops, and a teacher that is its running average. Subclasses compare the two."""

import copy
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from einops import rearrange
from torch import Tensor, nn

from icvit.data.augment.canvas import render_batch
from icvit.data.augment.views import Views
from icvit.methods.dino.batches import Masks, MultiCropBatch
from icvit.methods.dino.config import GLOBAL_CROPS, PretrainConfig
from icvit.methods.dino.heads import HeadConfig, Projector
from icvit.methods.dino.koleo import koleo
from icvit.methods.layer_decay import backbone_rule
from icvit.methods.rank import WatchedObjective
from icvit.models.vit import KeptPaths, ViT
from icvit.training.objective import ParameterRule
from icvit.training.schedules import cosine

Kind = Literal["cls", "patch"]  # the tokens that a loss reads
Tokens = dict[Kind, Tensor]  # (n, V, D) each
Target = TypeVar("Target")


class Rows(NamedTuple):
    """The tokens of the global crops that the losses read: each crop's cls, then the masked patches."""

    wanted: Tensor  # (2B + M,), into the flattened tokens
    weights: dict[Kind, Tensor]  # (B,) and (M,): each row's weight in its loss; 0 for padding


class Crops(NamedTuple):
    """A rendered micro-batch. Its shapes do not depend on the images' sizes."""

    whole: Tensor  # the global crops, (2B, C, H, W)
    local: Tensor | None
    whole_kept: KeptPaths
    local_kept: KeptPaths
    masks: Masks | None


class DistillationBatch(NamedTuple, Generic[Target]):
    """A micro-batch, with the teacher's targets."""

    crops: Crops
    rows: Rows
    targets: dict[Kind, Target]


class Network(nn.Module):
    """A backbone with its heads: the student, or the teacher."""

    def __init__(self, backbone: ViT, head: HeadConfig, kinds: Sequence[Kind], make_head: type[Projector]) -> None:
        super().__init__()
        self.backbone = backbone
        self.head_of = {kind: "cls" if head.shared else kind for kind in kinds}
        width = backbone.config.width
        self.heads = nn.ModuleDict({name: make_head(width, head) for name in sorted(set(self.head_of.values()))})

    def project(self, features: Tokens) -> Tokens:
        return {kind: self.heads[self.head_of[kind]](values) for kind, values in features.items()}


class SelfDistillation(WatchedObjective, Generic[Target]):
    config: PretrainConfig
    head: type[Projector]
    pairs: Tensor
    ema_rate: Tensor  # one less the teacher's momentum

    def __init__(self, config: PretrainConfig, backbone: ViT) -> None:
        super().__init__()
        self.config, self.steps = config, config.steps or 0
        self.kinds: list[Kind] = ["cls", "patch"] if config.loss.patch else ["cls"]
        backbone.mask_token.requires_grad_("patch" in self.kinds)
        self.student = Network(backbone, config.head, self.kinds, self.head)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        # Each student view learns from the teacher's global views other than itself.
        self.register_buffer("pairs", 1 - torch.eye(GLOBAL_CROPS + config.crops.local_count, GLOBAL_CROPS), False)
        self.register_buffer("ema_rate", torch.zeros(()), False)

    def rule(self, parameter_name: str) -> ParameterRule:
        _, part, name = parameter_name.split(".", 2)
        if part == "backbone":
            rule = backbone_rule(self.student.backbone, name, self.config.optimizer)
            return rule._replace(frozen_steps=round((self.config.head_warmup or 0) * self.steps))
        head, layer = name.split(".", 1)
        frozen_steps = 0 if layer.startswith("mlp") else round(self.config.head.freeze * self.steps)
        return ParameterRule(head, frozen_steps=frozen_steps)

    def schedule(self, step: int) -> None:
        self.ema_rate.fill_(1 - cosine(*self.config.teacher.momentum, step, self.steps))

    def prepare(self, micro_batches: Sequence[MultiCropBatch]) -> list[DistillationBatch[Target]]:
        """Run the teacher on every micro-batch first: Sinkhorn and the centres must see the whole global batch."""
        staged = [self._crops(batch) for batch in micro_batches]
        rows = [self._rows(crops) for crops in staged]
        features = [
            self._split(self.teacher.backbone(crops.whole, wanted=read.wanted), read)
            for crops, read in zip(staged, rows, strict=True)
        ]
        self.watch(features[0]["cls"][:, 0])
        targets = self.targets([self.teacher.project(part) for part in features], rows)
        return [DistillationBatch(*parts) for parts in zip(staged, rows, targets, strict=True)]

    def forward(self, batch: DistillationBatch[Target]) -> tuple[Tensor, dict[str, Tensor]]:
        crops, config, backbone = batch.crops, self.config, self.student.backbone
        hidden = crops.masks.hidden if crops.masks else None
        features = self._split(backbone(crops.whole, hidden, crops.whole_kept, batch.rows.wanted), batch.rows)
        losses = {}
        if config.loss.koleo:
            sub_batches = rearrange(features["cls"], "(g n) v d -> v g n d", n=config.group_size)
            losses["koleo"] = koleo(sub_batches).mean(dim=1).sum()
        if crops.local is not None:
            local = backbone(crops.local, kept=crops.local_kept, wanted=1)
            local = rearrange(local, "(b v) 1 1 d -> b v d", v=config.crops.local_count)
            features["cls"] = torch.cat([features["cls"], local], dim=1)
        losses |= self.losses(self.student.project(features), batch)
        total = torch.stack([getattr(config.loss, name) * value for name, value in losses.items()]).sum()
        return total, {f"{name}_loss": value for name, value in losses.items()}

    @torch.no_grad()
    def after_step(self, applied: Tensor) -> None:
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            teacher.lerp_(student, self.ema_rate)

    def pairs_of(self, kind: Kind) -> Tensor:
        """(student's views, teacher's views): 1 where the first learns from the second."""
        return self.pairs if kind == "cls" else self.pairs.new_ones(1, 1)

    def _crops(self, batch: MultiCropBatch) -> Crops:
        crops = self.config.crops
        whole = self._render(batch, batch.global_views, self.config.model.image_size)
        local = self._render(batch, batch.local_views, crops.local_size or 0) if crops.local_count else None
        return Crops(whole, local, batch.global_kept, batch.local_kept, batch.masks)

    def _render(self, batch: MultiCropBatch, views: Views, size: int) -> Tensor:
        return render_batch(batch.planes, batch.oversized, views, size, self.pairs.dtype).flatten(0, 1)

    def _rows(self, crops: Crops) -> Rows:
        images, model = len(crops.whole) // GLOBAL_CROPS, self.config.model
        patches, sequences = (model.image_size // model.patch_size) ** 2, crops.whole.shape[1] // model.in_channels
        leading = self.student.backbone.leading
        length = leading + sequences * patches
        wanted = torch.arange(images * GLOBAL_CROPS, device=crops.whole.device) * length
        pair_count = GLOBAL_CROPS * (len(self.pairs) - 1)
        weights: dict[Kind, Tensor] = {"cls": self.pairs.new_full((images,), 1 / (images * pair_count))}
        if crops.masks:
            places = crops.masks.places
            first_channel = places // patches * length + leading + places % patches
            channel_starts = torch.arange(sequences, device=places.device) * patches
            wanted = torch.cat([wanted, (first_channel + channel_starts[:, None]).flatten()])
            weights["patch"] = crops.masks.weights.to(self.pairs).repeat(sequences) / (
                sequences * images * GLOBAL_CROPS
            )
        return Rows(wanted, weights)

    def _split(self, tokens: Tensor, rows: Rows) -> Tokens:
        """(2B + M, D) -> cls (B, 2, D) and patch (M, 1, D)."""
        crops = len(rows.weights["cls"]) * GLOBAL_CROPS
        parts = rearrange(tokens[:crops], "(b v) d -> b v d", v=GLOBAL_CROPS), tokens[crops:, None]
        return dict(zip(self.kinds, parts, strict=False))

    def targets(self, projected: list[Tokens], rows: list[Rows]) -> list[dict[Kind, Target]]:
        """From the teacher's tokens of each micro-batch."""
        raise NotImplementedError

    def losses(self, projected: Tokens, batch: DistillationBatch[Target]) -> dict[str, Tensor]:
        """Of the student's tokens. Each is named as its weight in `config.loss` is."""
        raise NotImplementedError
