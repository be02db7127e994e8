"""PNG, JPEG, JPEG 2000 and the other picture formats. No palette, gamma or rotation is applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageMode
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from icvit.errors import require
from icvit.packing.readers import gdal
from icvit.packing.readers.base import Coding, Raster, Reader, Selection, check_decodable, needs, palette_name

PNG_PLANES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


class Png(Reader):
    name = "PNG"
    suffixes, signatures = (".png",), (b"\x89PNG",)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        with path.open("rb") as file:
            depth, colour_type = file.read(26)[24:]
        with PngImageFile(path) as picture:
            require(picture.n_frames == 1, "it is an animated PNG. Save its frames as a TIFF stack.")
            shape, coding = (picture.height, picture.width, PNG_PLANES[colour_type]), _coding(picture)
            clear = picture.info.get("transparency") if colour_type in (0, 2) and depth >= 8 else None
        dtype = np.dtype("uint16" if depth == 16 else "uint8")
        check_decodable(shape, dtype)

        @cache  # an alpha plane is looked at before the image is read
        def pixels() -> np.ndarray:
            with PngImageFile(path) as picture:
                picture.verify()  # decoding alone does not look at the checksums
            if depth == 16:  # Pillow cuts 16-bit colour to 8 bits
                return np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))[..., : shape[2]]
            with PngImageFile(path) as picture:
                return np.atleast_3d(np.asarray(picture, dtype))

        def opaque(selection: Selection) -> np.ndarray:
            return (pixels()[selection[:2]] != clear).any(axis=2, keepdims=True)

        nodata, valid = (None, opaque) if isinstance(clear, tuple) else (clear, None)  # one colour may be transparent
        yield [Raster("YXS", shape, dtype, lambda part: pixels()[part], nodata=nodata, coding=coding, valid=valid)]


class Jpeg(Reader):
    name = "JPEG"
    suffixes, signatures = (".jpg", ".jpeg"), (b"\xff\xd8",)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        with JpegImageFile(path) as picture:
            yield [_raster(picture)]


class Bitmap(Reader):
    name = "BMP, GIF, WebP"
    suffixes = (".bmp", ".gif", ".webp")

    def recognises(self, path: Path, head: bytes) -> bool:
        bmp = head.startswith(b"BM") and head[6:10] == bytes(4)
        return bmp or head.startswith((b"GIF87a", b"GIF89a")) or head.startswith(b"WEBP", 8)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        with Image.open(path, formats=("BMP", "GIF", "WEBP")) as picture:
            require(not getattr(picture, "is_animated", False), "it is animated. Save its frames as a TIFF stack.")
            yield [_raster(picture)]


class Jpeg2000(Reader):
    name = "JPEG 2000"
    suffixes, signatures = (".jp2", ".j2k"), (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")

    def recognises(self, path: Path, head: bytes) -> bool:
        return super().recognises(path, head) and path.suffix.lower() != ".nd2"  # whose first version begins alike

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        """Through GDAL, which can decode a window of a Sentinel-2 band without the rest."""
        needs(self.name, "rasterio")
        with gdal.open_dataset(path, "JP2OpenJPEG") as file:

            def read(selection: Selection) -> np.ndarray:
                bands, rows, columns = selection
                return file.read(window=((rows.start, rows.stop), (columns.start, columns.stop)))[bands]

            shape, dtype, placement = (file.count, *file.shape), np.dtype(file.dtypes[0]), gdal.placement_of(file)
            scales = tuple(zip(file.scales, file.offsets, strict=True))
            coding = Coding(scales, alpha=file.colorinterp[-1].name == "alpha")
            yield [Raster("SYX", shape, dtype, read, nodata=file.nodata, placement=placement, coding=coding)]


def _raster(picture: Image.Image) -> Raster:
    mode = ImageMode.getmode(picture.mode)
    shape, dtype = (picture.height, picture.width, len(mode.bands)), np.dtype(mode.typestr)
    check_decodable(shape, dtype)
    return Raster("YXS", shape, dtype, lambda part: np.atleast_3d(np.asarray(picture))[part], coding=_coding(picture))


def _coding(picture: Image.Image) -> Coding:
    if picture.mode == "P" and picture.palette:
        layout = picture.palette.rawmode or picture.palette.mode
        colours = np.frombuffer(bytes(picture.palette.palette), np.uint8).reshape(-1, len(layout))
        return Coding(colours=palette_name(colours[:, [layout.index(band) for band in "RGB"]], 256))
    return Coding(colours="CMYK" if picture.mode == "CMYK" else "", alpha=picture.mode in ("LA", "RGBA"))
