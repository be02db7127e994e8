"""A program's own function, or torch module, as an encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from icvit.data.images import Inputs
from icvit.data.shards import Channel
from icvit.errors import require
from icvit.inference.encoders.base import Encoder, Outputs
from icvit.inference.request import EncoderRequest
from icvit.weights.matching import Scaling


class Function(Encoder):
    """It is given a float32 tensor (B, C, H, W) as stored, unless `stats` or `input.size` say otherwise."""

    joins_channels = mixed_scales = True

    def __init__(self, request: EncoderRequest, function: Callable[[Tensor], Any]) -> None:
        super().__init__(request)
        self.function, self.address, self.size = function, request.address, self.config.input.size or 0
        unscaled = Scaling([Channel(name, 0, 1, 0, 0) for name in self.channels], "none")
        self.scale_by(request.scaling() if self.config.stats else unscaled)
        self.width = 0
        self.width = self.run(self.source.table().slice(0, 2))["features"].shape[2]

    def encode(self, inputs: Inputs) -> Tensor:
        weights = self.function.parameters() if isinstance(self.function, nn.Module) else iter(())
        images = inputs.planes.to(next(weights, torch.empty(0)).device)
        given = self.function(images)
        features = given if isinstance(given, Tensor) else torch.tensor(np.asarray(given, np.float32))
        require(
            features.shape[:1] == images.shape[:1] and features.numel() and self.width in (0, features[0].numel()),
            f"{self.address} gave the shape {tuple(features.shape)} for {tuple(images.shape)}. Return a row for each "
            "image, always of one length.",
        )
        return features.reshape(len(images), 1, -1).to(self.device)

    def compute(self, work: Callable[[], Outputs], planes: int) -> Outputs:
        """In the precision that the function has. A module runs in evaluation mode, and is left as it was."""
        modules = list(self.function.modules()) if isinstance(self.function, nn.Module) else []
        modes = [module.training for module in modules]
        try:
            for module in modules:
                module.training = False
            with torch.no_grad():
                return work()
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
