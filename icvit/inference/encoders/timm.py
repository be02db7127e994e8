"""`timm:NAME`: any of timm's models, with its classifier removed."""

from types import ModuleType

from torch import Tensor

from icvit.errors import require
from icvit.inference.encoders.library import Backbone, LibraryEncoder
from icvit.inference.request import EncoderRequest


class Timm(LibraryEncoder):
    name = library = "timm"

    def load(self, library: ModuleType, request: EncoderRequest, size: int | None) -> Backbone:
        # Not by `set_input_size`, which would also shrink a Swin's windows to an eighth of the grid.
        model = library.create_model(request.argument, pretrained=True, num_classes=0, img_size=size)
        config = model.pretrained_cfg
        channels, _, own = config["input_size"]
        require(channels == 3, f"{request.address} takes {channels} channels. Give an RGB model.")
        stages = getattr(model, "feature_info", [])
        stride = max((stage["reduction"] for stage in stages if isinstance(stage, dict)), default=32)

        def grid(images: Tensor) -> Tensor:
            require(hasattr(model, "forward_intermediates"), f"{request.address} gives no grid of features.")
            (last,) = model.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
            return last.permute(0, 2, 3, 1)

        sized = hasattr(model, "set_input_size")  # it has a position table, or windows
        return Backbone(model, model, config["mean"], config["std"], own, stride, grid, built_for_size=sized)
