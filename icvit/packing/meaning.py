"""From the numbers that a file stores to what they stand for: scale and offset, polarity, colour and validity."""

import itertools

import numpy as np
from PIL import Image

from icvit.data.shards import is_valid
from icvit.errors import require
from icvit.packing.readers.base import Coding, Raster

COLOUR_MODES = {"YCbCr": ("YCbCr", 3), "CMYK": ("CMYK", 4), "CIELAB": ("LAB", 3), "ICCLAB": ("LAB", 3)}  # Pillow's
ALPHA = "an alpha plane"
OPAQUE = (1, 255, 65535)
OPAQUE_SHARE = 0.8  # of the visible pixels. The rest are a soft edge


class Meaning:
    """Of one raster with `channels` planes."""

    def __init__(self, raster: Raster, coding: Coding, channels: int, nodata: float | None) -> None:
        self.coding, self.stored, self.channels = coding, raster.dtype, channels
        self.masked, self.by_alpha = raster.valid is not None, False
        self.stored_nodata = self.nodata = nodata
        self.colours, self.mode = coding.colours, None
        self.scaled = any(scale != 1 for scale, _ in coding.scales)
        self.shifted = any(offset != 0 for _, offset in coding.scales)
        if coding.inverted_bits:
            require(raster.dtype.kind in "iu", "0 is white in it, and nothing says what black is. Pass --as-stored.")
            self.nodata = None if nodata is None else self._inverted(np.array(nodata, raster.dtype)).item()
        mode, planes = COLOUR_MODES.get(coding.colours, (None, 0))
        if raster.dtype == "uint8" and channels == planes and nodata is None:
            self.colours, self.mode, self.channels = "", mode, 3

    def look_at_alpha(self, windows: list[np.ndarray], whole: bool) -> None:
        """Many programs declare any fourth band as alpha. It is validity only if it looks like it."""
        pixels = np.concatenate([window.reshape(self.channels, -1) for window in windows], axis=1)
        colours, alpha = pixels[:-1], pixels[-1]
        visible = alpha[alpha != 0]
        top = visible.max(initial=0)
        opaque = not visible.size or (
            top in OPAQUE[self.stored.kind != "f" :] and (visible == top).mean() >= OPAQUE_SHARE
        )
        if opaque and 2 * visible.size < alpha.size:  # over a picture, it is a sparse stain or the mask of a cell
            hidden = colours[:, alpha == 0]
            opaque = (hidden == hidden[:, :1]).all(axis=0).mean() >= OPAQUE_SHARE
        if opaque:
            self.channels, self.by_alpha = self.channels - 1, True
            self.masked |= not whole or visible.size < alpha.size

    @property
    def needs_floats(self) -> bool:
        """Missing pixels are then NaN."""
        return self.scaled or self.shifted or (self.masked and self.nodata is None)

    @property
    def conversions(self) -> list[str]:
        """What makes its channels other than the stored numbers."""
        made = {
            "a scale or offset": self.scaled or self.shifted,
            "white-is-zero": self.coding.inverted_bits,
            self.coding.colours: self.mode,
            ALPHA: self.by_alpha,
        }
        return [name for name, applied in made.items() if applied]

    def apply(self, pixels: np.ndarray, valid: np.ndarray | None, floats: bool) -> np.ndarray:
        """(C, h, w) as stored, and where a mask says that they are valid."""
        if self.by_alpha:
            valid = pixels[-1:] != 0 if valid is None else valid[:-1] & (pixels[-1:] != 0)
            pixels = pixels[:-1]
        if self.mode:
            pixels = self._as_rgb(pixels)
        if self.coding.inverted_bits:
            pixels = self._inverted(pixels)
        if not floats:
            return (
                pixels if valid is None or not self.masked else np.where(valid, pixels, self.stored.type(self.nodata))
            )
        values = pixels.astype(np.result_type(self.stored, "float32"))
        if self.scaled or self.shifted:
            for plane, stored, (scale, offset) in zip(values, pixels, itertools.cycle(self.coding.scales)):
                plane[:] = stored * np.float64(scale) + offset  # so equal values in two codings come out equal
        np.copyto(values, np.nan, where=~is_valid(pixels, self.nodata))
        if valid is not None:
            np.copyto(values, np.nan, where=~valid[: len(values)])
        return values

    def _inverted(self, pixels: np.ndarray) -> np.ndarray:
        return ~pixels if self.stored.kind == "i" else self.stored.type(2**self.coding.inverted_bits - 1) - pixels

    def _as_rgb(self, pixels: np.ndarray) -> np.ndarray:
        if self.coding.colours == "ICCLAB":  # its a and b count from 128, where CIELAB's have a sign
            pixels = pixels ^ np.array([0, 128, 128], "uint8")[:, None, None]
        picture = Image.frombytes(str(self.mode), pixels.shape[:0:-1], pixels.transpose(1, 2, 0).tobytes())
        return np.asarray(picture.convert("RGB")).transpose(2, 0, 1)
