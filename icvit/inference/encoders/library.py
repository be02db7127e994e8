"""A stock RGB model that its own library runs: on colour images, or on each channel as a grey one."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor, nn

from icvit import hardware, tensorfile
from icvit.data.images import Inputs
from icvit.data.shards import Channel
from icvit.errors import UserError, first_line, require
from icvit.inference.encoders.base import Encoder, join_grids
from icvit.inference.request import EncoderRequest
from icvit.weights.matching import Scaling

GREY, CONTRAST = 0.449, 0.226  # the mean and deviation of ImageNet's pixels, from 0 to 1
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}  # of all planes; on a CPU, larger batches fall out of the cache


@dataclass
class Backbone:
    model: nn.Module
    pool: Callable[[Tensor], Tensor]  # normalised (B, 3, H, W) -> (B, F)
    mean: Sequence[float]  # of pixels from 0 to 1, by input channel
    std: Sequence[float]
    size: int  # that it was trained at
    stride: int
    grid: Callable[[Tensor], Tensor]  # the same -> (B, rows, columns, F)
    blue_first: bool = False
    built_for_size: bool = False  # whether another size needs it to be loaded again


class LibraryEncoder(Encoder):
    """A plane's z-scores are given the brightness and contrast of a photograph, and then the model's own statistics."""

    library: str

    def load(self, library: ModuleType, request: EncoderRequest, size: int | None) -> Backbone:
        """`size` is given only if the model is `built_for_size`."""
        raise NotImplementedError

    def __init__(self, request: EncoderRequest) -> None:
        super().__init__(request)
        try:
            library = importlib.import_module(self.library)
        except ImportError as error:
            raise UserError(
                f"{request.address} needs {self.library}. In icvit's folder, run: pip install '.[{self.library}]'"
            ) from error
        colours = request.rgb_channels()
        own = Scaling([Channel(name, 255 * GREY, 255 * CONTRAST, 0, 255) for name in self.channels], "model")
        self.scale_by(own if colours and request.is_8_bit else request.scaling())
        try:
            self.backbone = backbone = self.load(library, request, None)
        except UserError:
            raise
        except Exception as error:  # the libraries pass on those of the Hub's client, and of every model's code
            raise UserError(f"{self.library} could not load {request.address}: {first_line(error)}") from error
        about = type(backbone.model).__name__, library.__version__, backbone.mean, backbone.std
        self.fingerprint = tensorfile.digest(backbone.model.state_dict(), ascii(about))
        self.joins_channels = bool(colours)
        self.order = [self.channels.index(name) for name in (colours or ())][:: -1 if backbone.blue_first else 1]
        dtype = hardware.weight_dtype(self.precision)
        mean, std = torch.tensor([backbone.mean, backbone.std], dtype=dtype, device=self.device)[..., None, None]
        self.gain, self.offset = CONTRAST / std, (GREY - mean) / std
        self.size = self._fitting_size(library, request)
        for layer in self.backbone.model.modules():
            if type(layer) in (nn.Conv2d, nn.Linear):  # autocast would round their weights again for every batch
                layer.to(hardware.DTYPES[self.precision])

    def _fitting_size(self, library: ModuleType, request: EncoderRequest) -> int:
        """Some models take only their own size, and only trying tells which."""
        own, given = self.backbone.size, self.config.input
        for failures, size in enumerate(dict.fromkeys([request.size(own, self.backbone.stride), own])):
            try:
                # A failed pass can leave a model changed: transformers' Swin keeps the windows that it shrank.
                if failures or (self.backbone.built_for_size and size != own):
                    self.backbone = self.load(library, request, None if failures else size)
                model = self.backbone.model.eval().to(self.device, self.offset.dtype)
                for parameter in (each for each in model.parameters() if each.ndim == 4):
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
                with torch.no_grad():
                    self.width = self.backbone.pool(self.offset.expand(1, -1, size, size)).shape[1]
                return size
            except Exception as error:
                cause = f"{request.address} fails on an image of {size} px ({first_line(error)})."
                require(size == own or not (given.size or given.max_size), f"{cause} Its own is input.size={own}.")
        raise UserError(f"{cause} Give a backbone for images.")

    @property
    def sees_rgb(self) -> bool:
        return self.joins_channels

    def encode(self, inputs: Inputs) -> Tensor:
        return self._through(self.backbone.pool, inputs.planes)

    def grid_features(self, inputs: Inputs) -> Tensor:
        return join_grids(self._through(self.backbone.grid, inputs.planes), self.config.features)

    def _through(self, network: Callable[[Tensor], Tensor], planes: Tensor) -> Tensor:
        images = planes[:, self.order] if self.order else planes.flatten(0, 1)[:, None]
        images = torch.addcmul(self.offset, images, self.gain).contiguous(memory_format=torch.channels_last)
        return network(images).unflatten(0, (len(planes), -1))

    def batch_size(self, planes: int) -> int:
        pixels = (1 if self.joins_channels else planes) * self.size**2
        return max(1, min(self.config.batch_size, BATCH_PIXELS[self.device.type] // pixels))
