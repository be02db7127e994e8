"""The images that an encoder is opened for, and the size, colours and scaling that follow from them."""

import math
from dataclasses import dataclass

import torch

from icvit.data.shards import Source
from icvit.data.sizes import has_one_size, typical_side
from icvit.errors import UserError, require
from icvit.inference.config import EmbedConfig
from icvit.models.config import ViTConfig
from icvit.weights.description import Description
from icvit.weights.matching import Scaling, choose_scaling

COLOURS = (("red", "green", "blue"), ("r", "g", "b"), ("c0", "c1", "c2"))  # a JPEG's or PNG's are unnamed
LEAST_SIZE = 56  # a stock model is given no smaller image
STOCK = Description(ViTConfig())  # knows no source, and takes z-scores


@dataclass(frozen=True)
class EncoderRequest:
    address: str
    source: Source
    channels: list[str]
    config: EmbedConfig
    device: torch.device
    self_contained: bool  # the job compares the source only with itself, so its scaling and size may follow the source
    side: int | None = None  # of the images that it will be given, if they are not the source's own

    @property
    def argument(self) -> str:
        return self.address.partition(":")[2]

    def scaling(self, description: Description = STOCK, chosen: str | None = None) -> Scaling:
        """By `stats=`, or else by the trained source that was `chosen` or that fits."""
        source, stats = self.source, self.config.stats
        scaling = choose_scaling(description, source, self.channels, stats, chosen)
        if scaling is None and self.self_contained:
            scaling = choose_scaling(description, source, self.channels, "data", chosen)
        if scaling is None:
            trained = " Or give source=NAME for a trained source's." if description.sources else ""
            raise UserError(
                f"{self.address} has no statistics for the {source.manifest.dtype} channels {', '.join(self.channels)} "
                f"of {source.name}. Say how to scale them: stats=SHARD_FOLDER or stats=FILE.json to scale several sets "
                f"alike, stats=data for this set's own, or stats=per-image.{trained}"
            )
        return scaling

    @property
    def is_8_bit(self) -> bool:
        """Whether a stock model's own statistics can scale these images."""
        return self.source.manifest.units == "uint8" and self.config.stats is None

    def rgb_channels(self) -> list[str] | None:
        """Red, green and blue, if a stock model is to see the channels as colours."""
        asked, by_name = self.config.input.rgb, {name.lower(): name for name in self.channels}
        require(
            not asked or len(self.channels) == 3,
            f"input.rgb=true needs 3 channels, and {self.source.name} gives {len(self.channels)}. Choose red, green "
            "and blue with --channels.",
        )
        whole = len(self.source.channel_names) == len(self.channels)
        for names in COLOURS if asked or (asked is None and self.is_8_bit) else ():
            if sorted(map(str.lower, self.channels)) == sorted(names) and (
                names != COLOURS[-1] or (whole and not asked)
            ):
                return [by_name[name] for name in names]
        return self.channels if asked else None

    def size(self, own: int, stride: int) -> int:
        """For a stock model of this `own` size: the images' side in whole strides, unless the user has chosen."""
        given = self.config.input
        if given.size or given.max_size:
            return given.size or min(own, given.max_size or own)
        if not (self.self_contained or has_one_size(self.source)):  # the next plate's typical side may be another
            return own
        side = self.side or typical_side([self.source], long=given.fit != "crop")
        return min(own, max(round(side / stride), math.ceil(LEAST_SIZE / stride)) * stride)
