"""What travels with a model's tensors."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from icvit import config
from icvit.data.scaling import Normalization
from icvit.data.shards import Channel, Source
from icvit.models.config import ViTConfig


@dataclass(frozen=True)
class TrainedSource:
    """A source as the model saw it."""

    name: str
    dtype: str
    channels: list[Channel]
    samples: int
    classes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, source: Source, classes: list[str] | None = None) -> Self:
        return cls(source.name, source.manifest.dtype, source.manifest.channels, source.count("train"), classes or [])

    @property
    def channel_names(self) -> list[str]:
        return [channel.name for channel in self.channels]


@dataclass(frozen=True)
class Description:
    backbone: ViTConfig
    normalize: Normalization = "dataset"
    sources: list[TrainedSource] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)  # how it was trained, for people to read

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        sources = [
            TrainedSource(**source | {"channels": [Channel(**channel) for channel in source["channels"]]})
            for source in fields["sources"]
        ]
        return cls(config.restore(ViTConfig, fields["backbone"]), fields["normalize"], sources, fields["recipe"])
