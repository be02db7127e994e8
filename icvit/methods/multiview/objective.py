"""One network embeds every view, and a loss compares the embeddings."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icvit.data.augment.canvas import render_batch
from icvit.hardware import widen
from icvit.methods.multiview.batches import MultiViewBatch
from icvit.methods.multiview.config import MultiViewConfig
from icvit.methods.pretraining import BackboneAndHead
from icvit.models.vit import ViT

Loss = Callable[[Tensor, Tensor], tuple[Tensor, dict[str, Tensor]]]  # of embeddings and random directions


class MultiViewObjective(BackboneAndHead):
    config: MultiViewConfig

    def __init__(self, config: MultiViewConfig, backbone: ViT, loss: Loss) -> None:
        super().__init__(config, backbone)
        self.loss = loss
        self.expand = nn.Linear(2 * config.model.width, config.projector.hidden, bias=False)
        self.project = nn.Linear(config.projector.hidden, config.projector.width)

    def forward(self, batch: MultiViewBatch) -> tuple[Tensor, dict[str, Tensor]]:
        views, dtype = self.config.views, self.project.weight.dtype
        images = render_batch(batch.planes, batch.oversized, batch.views, views.size or 0, dtype).flatten(0, 1)
        tokens = self.backbone(images, kept=batch.kept)[:, 0]
        features = torch.cat([tokens[:, 0], tokens[:, self.backbone.leading :].mean(dim=1)], dim=1)  # as in `embed`
        self.watch(tokens[:: views.count, 0])
        hidden = widen(self.expand(features)).unflatten(0, (len(batch.directions), -1))
        # Batch normalisation within a sub-batch, so that the number of processes changes nothing.
        hidden = F.layer_norm(hidden.mT, hidden.shape[1:2]).mT
        embeddings = rearrange(widen(self.project(F.gelu(hidden))), "g (n v) d -> g v n d", v=views.count)
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.loss(embeddings, batch.directions.to(embeddings.dtype))
