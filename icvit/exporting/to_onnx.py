"""A backbone or a finetuned model as an ONNX graph."""

import importlib.util
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

from icvit.data.scaling import level_count
from icvit.errors import require
from icvit.models.channel_vit import ChannelViT
from icvit.models.vit import ViT
from icvit.weights.description import Description
from icvit.weights.store import Weights

USAGE = """\
import onnxruntime

session = onnxruntime.InferenceSession(f"{FOLDER}/model.onnx")
(tokens,) = session.run(None, {"images": planes})  # cls comes first"""

FINETUNED_USAGE = """\
import onnxruntime

session = onnxruntime.InferenceSession(f"{FOLDER}/model.onnx")
present = numpy.arange(images.shape[1], dtype=numpy.int64)  # or any of them, in any order
inputs = {"images": images[:, present], "channels": present}
features, logits = session.run(None, inputs)"""

MAX_INLINE_BYTES = 1.9e9  # a protobuf file ends at 2 GB


class _Backbone(nn.Module):
    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> Tensor:
        """(B, 1, S, S) -> (B, T, D)."""
        return self.vit(images)[:, 0]


class _Finetuned(nn.Module):
    ids: Tensor

    def __init__(self, model: ChannelViT, source: int) -> None:
        super().__init__()
        self.model, self.source = model, source
        self.register_buffer("ids", torch.tensor(list(model.channel_ids[source].values())))

    def forward(self, images: Tensor, channels: Tensor, levels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(B, k, S, S), those k channels' places among the source's, and (B, k, L) -> (B, D), (B, outputs, ...)."""
        pooled, logits = self.model(images, self.ids[channels], self.source, levels)
        return pooled.feature, logits


def finetuned_usage(description: Description) -> str:
    levels = ', "levels": levels[:, present]' if level_count(description.normalize) else ""
    return FINETUNED_USAGE.replace('"channels": present', f'"channels": present{levels}')


def file_name(source: int) -> str:
    """Each source of a finetuned model has its own channels and classes, and so its own graph."""
    return f"model-{source}.onnx" if source else "model.onnx"


def write(weights: Weights, folder: Path) -> None:
    require(importlib.util.find_spec("onnxscript"), "--format onnx needs onnxscript: pip install onnx onnxscript")
    model, vit = weights.model(), weights.description.backbone
    # No axis that should stay free may be 1 long in the example, or as long as another.
    if isinstance(model, ViT):
        example = {"images": torch.zeros(5, vit.in_channels, vit.image_size, vit.image_size)}
        _save(_Backbone(model), example, {"images": {0: "batch"}}, ["tokens"], folder / file_name(0))
        return
    example = {"images": torch.zeros(5, 2, vit.image_size, vit.image_size), "channels": torch.zeros(2).long()}
    free = {"images": {0: "batch", 1: "present"}, "channels": {0: "present"}}
    if count := level_count(weights.description.normalize):
        example["levels"], free["levels"] = torch.zeros(5, 2, count), free["images"]
    for source in range(len(model.channel_ids)):
        _save(_Finetuned(model, source), example, free, ["features", "logits"], folder / file_name(source))


def _save(
    model: nn.Module, example: dict[str, Tensor], free: dict[str, dict[int, str]], outputs: list[str], path: Path
) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # Only strict tracing keeps len() of a tensor symbolic. Dim.DYNAMIC fails if an axis does become fixed.
        shapes = {name: dict.fromkeys(axes, Dim.DYNAMIC) for name, axes in free.items()}
        traced = torch.export.export(model.eval(), (), example, dynamic_shapes=shapes, strict=True)
        program = torch.onnx.export(traced, dynamic_shapes=free, output_names=outputs, verbose=False)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path, external_data=sum(p.nbytes for p in model.parameters()) > MAX_INLINE_BYTES)
