"""The description that is stored with a model's tensors."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from icvit import config
from icvit.data.images import Fit
from icvit.data.scaling import Normalization, level_count
from icvit.data.shards import Channel, Source
from icvit.models.channel_vit import ChannelViT, ChannelViTConfig
from icvit.models.config import ViTConfig
from icvit.targets.base import Target, choose_target


@dataclass(frozen=True)
class TrainedSource:
    """A source as the model saw it."""

    name: str
    dtype: str
    channels: list[Channel]
    samples: int
    classes: list[str] = field(default_factory=list)  # the names of its outputs, whatever the target
    nodata: float | None = None  # the value that marked its missing pixels
    span: int | None = None  # the side in stored pixels that the input covers, where images keep one scale
    pixel_sizes: dict[str, list[float]] | None = None  # for maps: the least and the greatest in each stated unit

    @classmethod
    def of(cls, source: Source, classes: list[str] | None = None) -> Self:
        manifest = source.manifest
        return cls(
            source.name, manifest.units, manifest.channels, source.count("train"), classes or [], source.nodata()
        )

    @property
    def channel_names(self) -> list[str]:
        return [channel.name for channel in self.channels]


@dataclass(frozen=True)
class Description:
    backbone: ViTConfig
    normalize: Normalization = "dataset"
    sources: list[TrainedSource] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)  # how it was trained, for people to read
    finetuned: ChannelViTConfig | None = None  # what was built on the backbone
    fit: Fit = "pad"  # the default of input.fit
    as_stored: bool = False  # trained by the first release, which applied no tags to the numbers in files

    def channel_vit(self) -> ChannelViT:
        """The finetuned model, with fresh weights."""
        assert self.finetuned is not None
        channels, classes = [s.channel_names for s in self.sources], [len(s.classes) for s in self.sources]
        return ChannelViT(
            self.backbone, self.finetuned, channels, classes, level_count(self.normalize), self.target().head
        )

    def target(self) -> Target:
        classifier = (self.finetuned or ChannelViTConfig()).classifier
        return choose_target(classifier.target, classifier.multi_label)

    def kind(self) -> str:
        if self.finetuned is None:
            return "a single-channel ViT" if self.backbone.in_channels == 1 else "an early-fusion ViT"
        encoder = self.finetuned.encoder
        if encoder.fusion != "none":
            return f"a ViT with {encoder.fusion} fusion"
        return "a DC-ViT" if encoder.dsa else "an MC-ViT"

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        if self.finetuned and self.finetuned.classifier.target is None:  # the first release has no such setting
            del fields["finetuned"]["classifier"]["target"]
        if not self.as_stored:
            del fields["as_stored"]
        for source in fields["sources"]:
            for key in ("span", "pixel_sizes"):
                if source[key] is None:
                    del source[key]
        return fields

    def identity(self) -> dict[str, Any]:
        """What a fingerprint covers. A later field may only enter where it changes the outputs of the first release's
        weights: runs, scores and tables name those by their fingerprints. `fit` is recorded with the settings."""
        fields: dict[str, Any] = self.to_json() | {"recipe": None}
        del fields["fit"]
        fields.pop("as_stored", None)
        for source in fields["sources"]:
            if source["nodata"] is None:
                del source["nodata"]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        sources = [
            TrainedSource(**source | {"channels": [Channel(**channel) for channel in source["channels"]]})
            for source in fields["sources"]
        ]
        finetuned = fields.get("finetuned") and config.restore(ChannelViTConfig, fields["finetuned"])
        backbone, fit = config.restore(ViTConfig, fields["backbone"]), fields.get("fit", "crop")  # as 0.1.0 did
        as_stored = fields.get("as_stored", "fit" not in fields)
        return cls(backbone, fields["normalize"], sources, fields["recipe"], finetuned, fit, as_stored)
