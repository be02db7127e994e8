"""`icvit pretrain`: a ViT from unlabelled images, by self-distillation on single channels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from icvit import distributed, hardware
from icvit.console import say
from icvit.data.loader import TrainingSamples
from icvit.data.multicrop import MultiCropBatches
from icvit.data.order import source_shares
from icvit.data.paths import drop_rates
from icvit.data.shards import Source
from icvit.errors import require
from icvit.evaluation.config import EmbedConfig
from icvit.evaluation.encoder import Encoder
from icvit.evaluation.monitor import KnnMonitor
from icvit.files import Addresses
from icvit.jobs.runs import RunRequest, announce, batch_layout, take_architecture
from icvit.jobs.train import train
from icvit.models.vit import ViT
from icvit.tasks.distillation import Distillation
from icvit.tasks.distillation_config import PretrainConfig
from icvit.training.run import Run
from icvit.weights.description import Description, TrainedSource
from icvit.weights.store import header
from icvit.weights.strict import load_strictly

HEAD_WARMUP = 0.1
MONITOR_PLANES_PER_IMAGE = 0.1  # keeps the running k-NN to a few percent of a run's time


def pretrain(*settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None) -> Path:
    """Start or resume the run in `out`. `settings` are presets, YAML files and `key=value` pairs."""
    device = hardware.pick_device()
    with distributed.process_group(device):
        request = RunRequest(PretrainConfig, settings, data, out, weights, _resolve)
        if not request.finished():
            _train(request, device)
    return request.run.folder


def rehearse(
    *settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None
) -> RunRequest[PretrainConfig]:
    """Raise the mistakes that `pretrain` would, without training or writing."""
    request = RunRequest(PretrainConfig, settings, data, out, weights, _resolve)
    pretraining_batches(request.config, request.sources, source_shares(request.sources, request.config.data.weights))
    return request


def _resolve(config: PretrainConfig, request: RunRequest[PretrainConfig]) -> None:
    sources, start = request.sources, request.start
    fused = config.channels.most(sources) if config.channels.mode == "fused" else 1
    if start:
        take_architecture(config, request.settings, start)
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
    config.resolve(sum(source.count("train") for source in sources))


def _train(request: RunRequest[PretrainConfig], device: torch.device) -> None:
    config, sources, start = request.config, request.sources, request.start
    shares = source_shares(sources, config.data.weights)
    batches = pretraining_batches(config, sources, shares)
    torch.manual_seed(config.seed)
    backbone = ViT(config.model)
    if start:
        load_strictly(
            backbone, start.backbone().resized(config.model.image_size, "model.image_size").tensors, start.address
        )
    task = Distillation(config, backbone).to(device)
    recipe = {
        "job": "pretrain",
        "objective": _objective(config),
        "start": Path(start.address).name if start else "scratch",
        "steps": config.steps,
        "batch_size": config.batch_size,
    }
    description = Description(config.model, config.data.normalize, [TrainedSource.of(s) for s in sources], recipe)
    say(
        f"Pretraining a ViT of {sum(p.numel() for p in backbone.parameters()) / 1e6:.1f}M parameters with "
        f"{recipe['objective']}, on 2 crops of {config.model.image_size} px and {config.crops.local_count} of "
        f"{config.crops.local_size} px."
    )
    announce(config, sources, shares, [source.count("train") for source in sources])
    watched = [source for source in request.validated_sources() if config.eval_every and source.seems_labelled()]
    monitor = _monitor(task.teacher.backbone, description, watched, config, request.run)
    cost = config.flop_per_image(batches.most_channels // config.model.in_channels)
    train(request, task, device, batches, monitor, header(description, "task.teacher.backbone."), cost)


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


def _monitor(
    teacher: ViT, description: Description, sources: Sequence[Source], config: PretrainConfig, run: Run
) -> KnnMonitor:
    settings = EmbedConfig(workers=config.workers, precision=config.precision, compile="false")
    by_dataset = config.data.normalize == "dataset"
    encoders = [
        Encoder(teacher, description, s, s.channel_names, s.manifest.channels if by_dataset else None, settings)
        for s in sources
    ]
    planes = int(MONITOR_PLANES_PER_IMAGE * (config.steps or 0) * config.batch_size)
    return KnnMonitor(encoders, planes, config.seed, next((row for row in run.metrics() if row["step"] == 0), {}))
