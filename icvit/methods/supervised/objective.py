"""Training with labels. Every finetuning recipe is this one objective with other sampling, masking and loss weights."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.data.augment.canvas import render_batch
from icvit.data.augment.distortions import distort
from icvit.data.augment.mixing import mix
from icvit.methods.layer_decay import backbone_rule
from icvit.methods.supervised.batches import SourceBatch
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.decoder import Decoder
from icvit.methods.supervised.diversity import diverse_channels, token_diversity
from icvit.methods.supervised.reconstruction import reconstruction
from icvit.models import lora
from icvit.models.channel_vit import ChannelViT, Visible
from icvit.models.classifier import proxy_logits
from icvit.models.vit import patchify
from icvit.targets.base import Target
from icvit.targets.train_labels import TrainLabels
from icvit.training.objective import Objective, ParameterRule

TERMS = ("task", "reconstruction", "token_diversity", "channel_diversity")
LEVEL_RATE = 10.0  # times the learning rate: a patch has hundreds of inputs to move its token with, and levels have 4


class SupervisedObjective(Objective):
    ids: Tensor
    class_weights: Tensor
    best_score: Tensor

    def __init__(
        self,
        config: FinetuneConfig,
        model: ChannelViT,
        target: Target,
        labels: Sequence[TrainLabels],
        new: Sequence[str],
    ) -> None:
        """`new` names the model's parameters that no pretrained weights filled."""
        super().__init__()
        self.config, self.model, self.target, self.new = config, model, target, set(new)
        for name, parameter in model.named_parameters():
            if (config.freeze_backbone or config.lora.rank) and name not in self.new:
                parameter.requires_grad_(False)
        lora.add_adapters(model.backbone.blocks, config.lora)
        self.decoder = Decoder(config.model) if config.loss.reconstruction else None
        if config.loss.channel_diversity:
            anchors = torch.randn_like(model.channel_embed) / 8
            self.anchors = nn.Parameter(nn.init.orthogonal_(anchors) if config.loss.anchors == "all" else anchors)
        ids = [torch.tensor(list(source.values())) for source in model.channel_ids]
        self.register_buffer("ids", nn.utils.rnn.pad_sequence(ids, batch_first=True), persistent=False)
        weights = [torch.from_numpy(target.loss_weights(source, config.loss.balance)) for source in labels]
        self.register_buffer("class_weights", torch.cat(weights).float(), persistent=False)
        for outputs, source in zip(model.class_slices, labels, strict=True):
            target.calibrate(model.classifier, outputs, source)
        # The best weights so far are part of the objective, and so of every checkpoint: a resumed run still has them.
        self.best = copy.deepcopy(model).requires_grad_(False) if config.keep == "best" else None
        self.register_buffer("best_score", torch.tensor(torch.finfo().min))  # checkpoints must be finite

    def keep_if_best(self, score: float, levels: bool) -> bool:
        """A tie goes to the later weights, which have trained longer. Without `levels`, the kept ones ignore those."""
        better = self.best is not None and bool(self.best_score <= self.best_score.new_tensor(score))
        if self.best is not None and better:
            self.best.load_state_dict(self.model.state_dict())
            self.best_score.fill_(score)
            if not levels and self.best.level_embed is not None:
                self.best.level_embed.zero_()
        return better

    def rule(self, parameter_name: str) -> ParameterRule:
        name = parameter_name.removeprefix("model.")
        if name.startswith("backbone.") and not name.endswith(".alpha"):
            return backbone_rule(self.model.backbone, name.removeprefix("backbone."), self.config.optimizer)
        return ParameterRule("head", LEVEL_RATE if name == "level_embed" else 1.0)

    def forward(self, batches: Sequence[SourceBatch]) -> tuple[Tensor, dict[str, Tensor]]:
        weights = {term: weight for term in TERMS if (weight := getattr(self.config.loss, term))}
        totals = dict.fromkeys(weights, self.class_weights.new_zeros(()))
        for batch in batches:
            for term, value in self._losses(batch).items():
                if term in totals:
                    totals[term] = totals[term] + batch.weight.to(value.dtype) * value
        loss = torch.stack([weights[term] * value for term, value in totals.items()]).sum()
        if self.decoder is not None and batches[0].step_hides:  # perhaps only in another process's images
            loss = loss + 0 * torch.cat([weight.flatten()[:1] for weight in self.decoder.parameters()]).sum()
        return loss, {f"{term}_loss": value for term, value in totals.items()}

    def _losses(self, batch: SourceBatch) -> dict[str, Tensor]:
        config, model = self.config, self.model
        images, levels, ids = self._inputs(batch)
        projected, embeddings = model.project(images, ids, batch.source), model.embeddings(images, ids)
        hides = len(batch.shown) * batch.positions.shape[2] < len(ids) * projected.shape[2]
        visible = Visible(batch.shown, batch.positions) if hides else None
        read_patches = model.reads_patches or (hides and self.decoder is not None)
        kept = batch.path_factors.permute(1, 2, 0).unbind() if config.drop_path else None
        embedded = model.add_levels(projected + embeddings, ids, levels)
        tokens = model.encode(embedded, batch.source, read_patches, visible, kept)
        losses = {"task": self._task_loss(model.classifier(model.pooling(tokens), images, ids), batch)}
        if self.decoder is not None and visible is not None:
            predicted, hidden = self.decoder(tokens, embeddings, visible)
            patches = patchify(images, config.model.patch_size).flatten(1, 2).take_along_dim(hidden[..., None], dim=1)
            losses["reconstruction"] = reconstruction(
                predicted.flatten(0, 1), patches.flatten(0, 1), config.loss.fourier_share
            )
        if config.loss.token_diversity:
            losses["token_diversity"] = token_diversity(projected, *config.loss.token_pairs)
        if config.loss.channel_diversity:
            losses["channel_diversity"] = self._channel_diversity(ids)
        return losses

    def _inputs(self, batch: SourceBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The augmented images of the sampled channels, their levels, and those channels' ids."""
        levels = batch.levels.to(self.class_weights.dtype)
        size = self.config.model.image_size
        images = render_batch(batch.planes, batch.oversized, batch.views, size, levels.dtype)[:, 0]
        images, ids = distort(images, batch.distortions, self.config.distort), self.ids[batch.source, batch.channels]
        if self.config.mix.strength:
            images = mix(images, batch.mixes)
            levels = levels.lerp(levels[batch.mixes.partners], batch.mixes.shares.to(levels.dtype)[:, None, None])
        if batch.diverse is None:
            return images, levels, ids
        chosen = diverse_channels(self.model.channel_embed[ids], *batch.diverse, self.config.sampling.temperature)
        return images[:, chosen], levels[:, chosen], ids[chosen]

    def _task_loss(self, logits: Tensor, batch: SourceBatch) -> Tensor:
        truth = self.target.move(batch.targets, batch.views, batch.distortions, self.config.distort)
        losses = self._label_losses(logits, truth, batch.source)
        if self.config.mix.strength:
            others = self._label_losses(logits, truth[batch.mixes.partners], batch.source)
            losses = losses.lerp(others, batch.mixes.shares.to(losses.dtype))
        return losses.mean()

    def _label_losses(self, logits: Tensor, targets: Tensor, source: int) -> Tensor:
        """(b,)."""
        own, smoothing = self.model.class_slices[source], self.config.loss.label_smoothing
        if self.config.classifier.kind == "proxy":  # the proxies of all sources compete, as in the CHAMMI recipes
            return self.target.losses(logits, targets + own.start, self.class_weights, smoothing)
        return self.target.losses(logits[:, own], targets, self.class_weights[own], smoothing)

    def _channel_diversity(self, ids: Tensor) -> Tensor:
        """DiChaViT's CDL: the proxy loss, with channel embeddings as samples and their anchors as classes."""
        loss = self.config.loss
        anchors, own = (
            (self.anchors, ids)
            if loss.anchors == "all"
            else (self.anchors[ids], torch.arange(len(ids), device=ids.device))
        )
        return F.cross_entropy(proxy_logits(self.model.channel_embed[ids], anchors, loss.anchor_temperature), own)
