"""`icvit pretrain`: a ViT from unlabelled images, by self-distillation on single channels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from icvit import distributed, hardware
from icvit.config import Settings
from icvit.console import say
from icvit.data.augment.drop_path import drop_rates
from icvit.data.loader import TrainingSamples
from icvit.data.order import source_shares
from icvit.data.scaling import statistics_for
from icvit.data.shards import Source
from icvit.errors import require
from icvit.files import Addresses
from icvit.inference.config import EmbedConfig
from icvit.inference.encoder import Encoder
from icvit.methods import adaptive
from icvit.methods.dino.batches import MultiCropBatches
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.dino.objective import Distillation
from icvit.methods.monitor import KnnMonitor
from icvit.models.vit import ViT
from icvit.training.request import RunRequest, adapt, announce, batch_layout, shape_model
from icvit.training.train import train
from icvit.weights.description import Description, TrainedSource
from icvit.weights.first_release import learned_images_of
from icvit.weights.store import Weights, header
from icvit.weights.strict import load_strictly

HEAD_WARMUP = 0.1
MONITOR_PLANES_PER_IMAGE = 0.1  # keeps the running k-NN to a few percent of a run's time


def pretrain(*settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None) -> Path:
    """Start or resume the run in `out`. `settings` are presets, YAML files and `key=value` pairs."""
    device = hardware.pick_device()
    with distributed.process_group(device):
        request = RunRequest(PretrainConfig, settings, data, out, weights, resolve)
        if not request.finished():
            train(request, Dino, device)
    return request.run.folder


def dry_run(
    *settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None
) -> RunRequest[PretrainConfig]:
    """Raise the mistakes that `pretrain` would, without training or writing."""
    request = RunRequest(PretrainConfig, settings, data, out, weights, resolve)
    pretraining_batches(request.config, request.sources, source_shares(request.sources, request.config.data.weights))
    return request


def resolve(config: PretrainConfig, settings: Settings, request: RunRequest[PretrainConfig]) -> adaptive.Values:
    sources, start = request.sources, request.start
    fused = config.channels.most(sources) if config.channels.mode == "fused" else 1
    adapted = shape_model(config, settings, request)
    if start:
        require(config.model.in_channels == fused, f"{start.address} and channels.mode disagree on early fusion.")
        if fused > 1 and start.description.sources:
            known = start.description.sources[0].channel_names
            require(
                known == sources[0].channel_names,
                f"{start.address} fuses the channels {', '.join(known)}, in that order. Pack the data so.",
            )
    config.model.in_channels = fused
    if config.head_warmup is None:  # the gradients of random heads would ruin a trained backbone
        config.head_warmup = HEAD_WARMUP if start else 0
    rows = sum(source.count("train") for source in sources)
    planes = sum(source.count("train") * len(source.channel_names) for source in sources) // fused
    config.count_steps(rows)
    adapted |= adapt(config, settings, adaptive.pretraining(config, planes, continued=start is not None))
    config.resolve(rows)
    return adapted


class Dino:
    """The objective of a pretraining run, its batches and its validation."""

    def __init__(
        self, config: PretrainConfig, sources: Sequence[Source], start: Weights | None, device: torch.device
    ) -> None:
        self.config, shares = config, source_shares(sources, config.data.weights)
        self.batches = pretraining_batches(config, sources, shares)
        torch.manual_seed(config.seed)
        backbone = ViT(config.model)
        if start:
            resized = start.backbone().resized(config.model.image_size, "model.image_size")
            load_strictly(backbone, resized.tensors, start.address)
        self.objective = Distillation(config, backbone).to(device)
        recipe = {
            "job": "pretrain",
            "objective": _objective(config),
            "start": Path(start.address).name if start else "scratch",
            "steps": config.steps,
            "batch_size": config.batch_size,
        }
        trained = [TrainedSource.of(source) for source in sources]
        self.description = Description(config.model, config.data.normalize, trained, recipe, fit=config.data.fit)
        self.header = header(self.description, "task.teacher.backbone.", learned_images_of(start, sources))
        self.flop_per_image = config.flop_per_image(self.batches.most_channels // config.model.in_channels)
        say(
            f"Pretraining a ViT of {sum(p.numel() for p in backbone.parameters()) / 1e6:.1f}M parameters with "
            f"{recipe['objective']}, on 2 crops of {config.model.image_size} px and {config.crops.local_count} of "
            f"{config.crops.local_size} px."
        )
        announce(config, sources, shares, [source.count("train") for source in sources])

    def validator(self, sources: Sequence[Source], request: RunRequest[PretrainConfig]) -> KnnMonitor:
        config, teacher = self.config, self.objective.teacher.backbone
        settings = EmbedConfig(workers=config.workers, precision=config.precision, compile="false")
        encoders = []
        for source in sources:
            if config.eval_every and source.seems_labelled():
                statistics = statistics_for(config.data.normalize, source.manifest.channels)
                encoders.append(Encoder(teacher, self.description, source, source.channel_names, statistics, settings))
        planes = int(MONITOR_PLANES_PER_IMAGE * (config.steps or 0) * config.batch_size)
        first_row = next((row for row in request.run.metrics() if row["step"] == 0), {})
        return KnnMonitor(encoders, planes, config.seed, first_row, request.first_release)


def pretraining_batches(config: PretrainConfig, sources: Sequence[Source], shares: np.ndarray) -> MultiCropBatches:
    layout = batch_layout(config)
    return MultiCropBatches(
        TrainingSamples(sources, shares, config.data.normalize, config.seed, layout.group_size),
        layout,
        config.channels,
        config.crops,
        config.augment,
        config.masks if config.loss.patch else None,
        config.model.image_size,
        config.model.patch_size,
        drop_rates(config.drop_path, config.model.depth, config.drop_path_uniform),
    )


def _objective(config: PretrainConfig) -> str:
    return "DINO" if not config.loss.patch else "DINOv2" if config.loss.koleo else "iBOT"
