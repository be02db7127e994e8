"""Load and save weights."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from icvit import tensorfile
from icvit.console import say
from icvit.errors import require
from icvit.models import lora
from icvit.models.channel_vit import ChannelViT
from icvit.models.vit import ViT
from icvit.runs.run import Run
from icvit.weights.description import Description
from icvit.weights.foreign import huggingface, timm
from icvit.weights.foreign.checkpoints import import_checkpoint
from icvit.weights.kinds import EXPORT_FILE, is_described, kind_of
from icvit.weights.learned_images import LearnedImages
from icvit.weights.sidecar import read_sidecar
from icvit.weights.strict import load_strictly


@dataclass(frozen=True)
class Weights:
    address: str
    description: Description
    tensors: dict[str, Tensor]
    step: int | None = None  # of the run, when they were saved
    memory: LearnedImages | None = None  # whose labels they, or the weights that they started from, have learned

    def model(self) -> ViT | ChannelViT:
        """The model as it was trained, in evaluation mode."""
        model = self.description.channel_vit() if self.description.finetuned else ViT(self.description.backbone)
        load_strictly(model, self.tensors, self.address)
        return model.eval()

    def backbone(self) -> Self:
        """The ViT alone, to start other training from."""
        if self.description.finetuned is None:
            return self
        fusion = self.description.finetuned.encoder.fusion
        require(
            fusion == "none", f"{self.address} has a patch embedding with {fusion} fusion, which fits no other model."
        )
        say(f"{self.address} is finetuned. Its ViT is used; its channel embeddings, alphas and head are not.")
        names = [name for name in self.tensors if name.startswith("backbone.") and not name.endswith(".alpha")]
        tensors = {name.removeprefix("backbone."): self.tensors[name] for name in names}
        return replace(self, description=replace(self.description, finetuned=None), tensors=tensors)

    def resized(self, size: int, key: str) -> Self:
        """The same model with its position table made for `size` pixels, which the user set as `key`."""
        self.description.backbone.grid(size, key)
        model = self.model()
        vit, name = (model, "pos_embed") if isinstance(model, ViT) else (model.backbone, "backbone.pos_embed")
        table = torch.cat([vit.pos_embed[:, :1], vit.positions(size, size)[None]], dim=1).detach()
        description = replace(self.description, backbone=replace(self.description.backbone, image_size=size))
        return replace(self, description=description, tensors=self.tensors | {name: table})

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any tensor, and with whatever decides how they are applied."""
        return tensorfile.digest(self.tensors, json.dumps(self.description.identity(), sort_keys=True))

    def save(self, folder: Path) -> None:
        tensorfile.write(
            folder / EXPORT_FILE, self.tensors, header(self.description, "", self.memory) | {"step": self.step}
        )


def header(description: Description, prefix: str, memory: LearnedImages | None) -> dict[str, Any]:
    """The header that makes a file loadable as weights: those of its tensors whose names start with `prefix`."""
    return {"description": description.to_json(), "prefix": prefix, "memory": memory and memory.to_text()}


def load_weights(address: str | Path, heads: int | None = None) -> Weights:
    """From a run, an export, `hf:owner/name`, a transformers folder, or a checkpoint of ours or of another project.

    `heads` is for a checkpoint that does not say how many it has.
    """
    address = str(address)
    place = huggingface.download(address) if address.startswith("hf:") else Path(address).expanduser()
    require(
        place.exists() or address.partition(":")[0] not in ("timm", "transformers", "intensity", "random"),
        f"{address} is for `icvit eval` and `icvit embed` alone. Give a ViT: a run, an export or hf:owner/name.",
    )
    require(place.exists(), f"{place} does not exist. Give a run, an export, a checkpoint file or hf:owner/name.")
    if place.name == EXPORT_FILE and kind_of(place) == "checkpoint" and is_described(place.parent):
        place = place.parent
    kind = kind_of(place)
    require(
        kind != "onnx",
        f"{place} was exported for onnx, which icvit does not read back. Give the run, or another of its exports.",
    )
    if kind == "transformers" or (kind is None and is_described(place)):  # the import names what is missing
        origin = address if address.startswith("hf:") else place.resolve().name
        return _checked(Weights(address, *huggingface.import_folder(place, origin)))
    path = _tensor_file(place, kind)
    if kind == "timm":
        description = Description.from_json(read_sidecar(place)["description"])
        tensors = timm.to_our_names(tensorfile.read_tensors(path), description.backbone)
        return _checked(Weights(address, description, tensors))
    if kind not in ("run", "icvit"):
        return _checked(Weights(address, *import_checkpoint(path, heads)))
    found = tensorfile.read_header(path)
    description = Description.from_json(found["description"])
    if (found["step"] or 0) < description.recipe.get("steps", 0) and kind == "run":
        say(f"Using {address} as it was at step {found['step']} of {description.recipe['steps']}.")
    memory = LearnedImages.from_text(found["memory"]) if found.get("memory") else None
    tensors = lora.merged(tensorfile.read_tensors(path, found["prefix"]))
    return Weights(address, description, tensors, found["step"], memory)


def _checked(imported: Weights) -> Weights:
    """Another project's file is refused unless every tensor has its place."""
    imported.model()
    return imported


def _tensor_file(place: Path, kind: str | None) -> Path:
    if place.is_file():
        return place
    if kind == "run":
        checkpoints = Run(place).checkpoints()
        require(checkpoints, f"The run {place} has no checkpoint yet. Wait for one, or lower checkpoint_every.")
        return checkpoints[-1]
    require((place / EXPORT_FILE).is_file(), f"{place} is neither a run nor an export: it has no {EXPORT_FILE}.")
    return place / EXPORT_FILE
