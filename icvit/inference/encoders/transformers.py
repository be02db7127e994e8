"""`transformers:NAME`, and any `hf:` model that is no plain ViT. No code from the Hub runs."""

import inspect
import math
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from icvit.console import say
from icvit.errors import listed, require
from icvit.inference.encoders.library import Backbone, LibraryEncoder
from icvit.inference.request import EncoderRequest
from icvit.weights.foreign.huggingface import IMAGENET, PROCESSOR

SIZE, STRIDE = 224, 32  # of a model that states none
STEM = 4  # the patch size of models that go on to merge their patches, as Swin and ConvNeXt do


class Transformers(LibraryEncoder):
    name = library = "transformers"

    def load(self, library: ModuleType, request: EncoderRequest, size: int | None) -> Backbone:
        local, (name, _, revision) = Path(request.argument).expanduser(), request.argument.partition("@")
        place, revision = (str(local), "main") if local.exists() else (name, revision or "main")
        options = {"revision": revision, "trust_remote_code": False}
        library.logging.set_verbosity_error()  # it lists the classifier's tensors, which no backbone needs
        library.logging.disable_progress_bar()
        stated = library.PretrainedConfig.get_config_dict(place, **options)[0]
        require(
            stated.get("model_type") in library.CONFIG_MAPPING,
            f"{place} has the model_type {stated.get('model_type')}, which transformers {library.__version__} lacks. "
            "icvit never runs code from the Hub. Upgrade transformers, or give your own function in Python.",
        )
        whole, loading = library.AutoModel.from_pretrained(place, output_loading_info=True, **options)
        model = getattr(whole, "vision_model", whole)  # as in CLIP and SigLIP
        parameters = inspect.signature(model.forward).parameters
        missing = sorted(key for key in loading["missing_keys"] if model is whole or key.startswith("vision_model."))
        require("pixel_values" in parameters, f"{place} is a {type(model).__name__}. Give a backbone for images.")
        absent = [
            key for key in missing if not ("pooler." in key or key.endswith(("num_batches_tracked", "mask_token")))
        ]
        require(not absent, f"{place} lacks the tensors {listed(absent, 3)}. Download it again.")
        config = model.config
        require(getattr(config, "num_channels", 3) == 3, f"{place} does not take 3 channels. Give an RGB model.")
        if hasattr(config, "mask_ratio"):  # an MAE would drop patches at random
            config.mask_ratio = 0.0
        pooled = not any("pooler." in key for key in missing)  # a classifier's checkpoint may have none
        has_cls = any(key.endswith(("cls_token", "class_embedding")) for key, _ in model.named_parameters())
        keywords = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {}

        def pool(images: Tensor) -> Tensor:
            outputs = model(pixel_values=images, **keywords)
            if pooled and outputs.get("pooler_output") is not None:
                return outputs["pooler_output"].flatten(1)
            last = outputs["last_hidden_state"]
            return last.mean(dim=(2, 3)) if last.ndim == 4 else last[:, 0] if has_cls else last.mean(dim=1)

        def grid(images: Tensor) -> Tensor:
            last = model(pixel_values=images, **keywords)["last_hidden_state"]
            if last.ndim == 4:
                return last.permute(0, 2, 3, 1)
            side = images.shape[-1] // stride if has_cls else math.isqrt(last.shape[1])
            in_order = side**2 <= last.shape[1] and not hasattr(config, "mask_ratio")  # an MAE shuffles its patches
            require(in_order, f"{place} gives no grid of features.")
            return last[:, -(side**2) :].unflatten(1, (side, side))

        patch = getattr(config, "patch_size", None)
        stride = patch if isinstance(patch, int) and (has_cls or patch > STEM) else STRIDE
        backbone = Backbone(model, pool, *IMAGENET, SIZE, stride, grid)
        if library.utils.cached_file(place, PROCESSOR, revision=revision, _raise_exceptions_for_missing_entries=False):
            _measure(library.AutoImageProcessor.from_pretrained(place, **options), backbone)
        else:
            say(f"{place} has no {PROCESSOR}, so it is given ImageNet's statistics.")
        return backbone


def _measure(processor: Any, backbone: Backbone) -> None:
    """Processors name and order their steps in many ways. What one does to plain colours tells all that is needed."""
    plain = [Image.new("RGB", (SIZE, SIZE), colour) for colour in ("black", "white", "red")]
    images = processor(images=plain, return_tensors="pt")["pixel_values"].double().numpy()
    black, white, red = images[:, :, images.shape[2] // 2, images.shape[3] // 2]
    std = 1 / (white - black)
    backbone.mean, backbone.std, backbone.size = (-black * std).tolist(), std.tolist(), min(images.shape[2:])
    backbone.blue_first = bool(np.argmax((red - black) * std) == 2)
