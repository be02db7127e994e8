"""From a value of `--weights` to an encoder of a source."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from icvit import config as configs
from icvit import hardware, plugins
from icvit.console import say_once
from icvit.data.shards import Channel, Source
from icvit.data.sizes import input_shape
from icvit.errors import require
from icvit.inference.config import EmbedConfig
from icvit.inference.encoders.base import Encoder
from icvit.inference.encoders.function import Function
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.request import EncoderRequest
from icvit.models.kernels import use_kernel
from icvit.models.vit import ViT
from icvit.weights.description import Description, TrainedSource
from icvit.weights.foreign import huggingface
from icvit.weights.foreign.backbone import KERNEL
from icvit.weights.kinds import kind_of
from icvit.weights.matching import Scaling, finetuned_source, own_source
from icvit.weights.sidecar import read_sidecar
from icvit.weights.store import Weights, load_weights

Given = str | Path | Callable[..., Any]
Config = TypeVar("Config", bound=EmbedConfig)

RANDOM = "random"
OWN_SETTINGS = ("input", "features", "model", "stats", "source", "precision", "batch_size")


class NamedEncoder:
    """Weights, a library's model, a baseline or a function. Its own settings may follow: `W,input.size=96`."""

    def __init__(self, given: Given) -> None:
        self.function = given if callable(given) else None
        self.title = getattr(given, "__name__", type(given).__name__) if self.function else str(given)
        whole = self.function or Path(self.title).expanduser().exists()
        self.address, *self.settings = [self.title] if whole else re.split(r",\s*(?=[a-z][\w.]*=)", self.title)
        for pair in self.settings:
            require(
                re.split("[.=]", pair)[0] in OWN_SETTINGS,
                f"{self.title}: an encoder's own settings are {', '.join(OWN_SETTINGS)}. Give {pair} apart.",
            )
        self.weights: Weights | None = None  # if icvit's own ViT runs them
        self.stock: Path | None = None  # where they lie, if they are another project's
        self.twin: Description | None = None  # the model that `random` is an untrained copy of
        self.given: configs.Settings = {}

    def load(self) -> None:
        """Read the weights if they are icvit's to run, or else find the library that runs them."""
        if self.function:
            return
        place = Path(self.address).expanduser()
        if not kind_of(place) and (
            self.address == RANDOM or self.address.partition(":")[0] in plugins.implementations(Encoder)
        ):
            return
        on_hub = self.address.startswith("hf:")
        place = huggingface.download(self.address) if on_hub else place
        require(
            place.exists(),
            f"{place} does not exist. Give a run, an export, a checkpoint file, hf:owner/name, timm:NAME, intensity or "
            "random.",
        )
        require(place.suffix not in (".parquet", ".csv"), f"{place} is a table. Give it to `icvit eval --features`.")
        if library := huggingface.library_of(place):
            name = self.address.removeprefix("hf:") if on_hub else str(place)
            prefix = ("hf-hub:" if on_hub else "local-dir:") if library == "timm" else ""
            self.address = f"{library}:{prefix}{name}"
        else:
            self.weights = replace(load_weights(place), address=self.address) if on_hub else load_weights(self.address)
            ours = kind_of(place) in ("run", "icvit") or read_sidecar(place if place.is_dir() else place.parent)
            self.stock = None if ours else place

    def about(self) -> dict[str, Any]:
        weights = self.weights
        return {
            "weights": self.title,
            "weights_fingerprint": weights and weights.fingerprint,
            "step": weights and weights.step,
        }

    @property
    def is_vit(self) -> bool:
        return self.weights is not None or self.address == RANDOM

    def configure(self, schema: type[Config], words: Sequence[str]) -> Config:
        """From the command's `words` and its own."""
        self.given = configs.gather(schema, [*words, *self.settings])
        return configs.build(schema, self.given)

    def open(
        self,
        source: Source,
        channels: Sequence[str] | None,
        config: EmbedConfig,
        device: torch.device,
        self_contained: bool,
        side: int | None = None,
    ) -> Encoder:
        names = _names(source, channels, config)
        request = EncoderRequest(self.address, source, names, config, device, self_contained, side)
        if self.function:
            return Function(request, self.function)
        encoder: Encoder
        if self.is_vit:
            encoder = _open_vit(self.weights or self._untrained(request), request, self.stock)
        else:
            encoder = plugins.implementations(Encoder)[self.address.partition(":")[0]](request)
        if encoder.sees_rgb and config.input.rgb is None:
            say_once(f"Stock models see {source.name} as RGB. With input.rgb=false they embed each channel alone.")
        return encoder

    def _untrained(self, request: EncoderRequest) -> Weights:
        """As `pretrain steps=0` makes it."""
        vit, source = request.config.model, request.source
        size, patch = (
            getattr(vit, key) if f"model.{key}" in self.given else None for key in ("image_size", "patch_size")
        )
        shape = input_shape([source], vit.image_size, size or request.config.input.size, patch)
        fitted = replace(vit, image_size=shape["model.image_size"], patch_size=shape["model.patch_size"])
        chosen = any(key.startswith("model.") for key in self.given)
        twin = self.twin if self.twin and not chosen else Description(fitted, "levels")
        with torch.random.fork_rng([]):
            torch.manual_seed(request.config.seed)
            tensors = ViT(twin.backbone).state_dict()
        return Weights(RANDOM, replace(twin, sources=[], recipe={"job": "untrained"}), tensors)


def load_all(
    encoders: Sequence[NamedEncoder],
    guard: Callable[[NamedEncoder], AbstractContextManager[None]] = lambda _: nullcontext(),
) -> list[NamedEncoder]:
    """Those that load within their `guard`. `random` takes after the first that icvit trained."""
    loaded = []
    for named in encoders:
        with guard(named):
            named.load()
            loaded.append(named)
    trained = (named.weights.description for named in loaded if named.weights and named.weights.description.sources)
    twin = next((each for each in trained if not each.finetuned and each.backbone.in_channels == 1), None)
    for named in loaded:
        named.twin = twin
    return loaded


def open_weights(
    weights: Weights,
    source: Source,
    channels: Sequence[str] | None,
    config: EmbedConfig,
    device: torch.device,
    self_contained: bool,
) -> FrozenModel:
    """For commands that need icvit's own ViT. `self_contained` is as in `EncoderRequest`."""
    names = _names(source, channels, config)
    return _open_vit(weights, EncoderRequest(weights.address, source, names, config, device, self_contained))


def _names(source: Source, channels: Sequence[str] | None, config: EmbedConfig) -> list[str]:
    return [source.channel_names[index] for index in source.channel_indices(channels or config.channels)]


def _open_vit(weights: Weights, request: EncoderRequest, stock: Path | None = None) -> FrozenModel:
    description, config, names, device = weights.description, request.config, request.channels, request.device
    chosen = config.source or (own_source(description, request.source) if request.self_contained else None)
    trained = description.sources.index(finetuned_source(description, names, chosen)) if description.finetuned else 0
    if stock:
        size = request.size(description.backbone.image_size, description.backbone.patch_size)
        config = replace(config, input=replace(config.input, size=size))
    colours = stock and stock.is_dir() and kind_of(stock) == "transformers" and request.rgb_channels()
    if stock and colours and (kernel := huggingface.colour_kernel(stock)) is not None:
        weights, scaling = _in_colour(weights, kernel, colours, stock, request)
    else:
        scaling = request.scaling(description, chosen)
    use_kernel(config.attention, device)
    model = weights.model().to(device, hardware.weight_dtype(hardware.pick_precision(config.precision, device)))
    encoder = FrozenModel(model, weights.description, names, scaling.statistics, config, trained, scaling.nodata)
    encoder.fingerprint, encoder.scaling = weights.fingerprint, scaling.origin
    return encoder.on(request.source)


def _in_colour(
    weights: Weights, kernel: torch.Tensor, colours: list[str], folder: Path, request: EncoderRequest
) -> tuple[Weights, Scaling]:
    """A stock ViT with its RGB kernel is an early-fusion ViT of those three channels."""
    statistics = zip(colours, *huggingface.pixel_statistics(folder), strict=True)
    own = {name: Channel(name, 255 * mean, 255 * std, 0, 255) for name, mean, std in statistics}
    scaling = Scaling([own[name] for name in request.channels], "model") if request.is_8_bit else request.scaling()
    backbone, source = (
        replace(weights.description.backbone, in_channels=3),
        TrainedSource("RGB", "uint8", [*own.values()], 0),
    )
    description = replace(weights.description, backbone=backbone, sources=[source])
    return replace(weights, description=description, tensors=weights.tensors | {KERNEL: kernel}), scaling
