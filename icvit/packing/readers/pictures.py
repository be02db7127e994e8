"""PNG, JPEG and JPEG 2000, with the values they store: no palette, gamma or rotation is applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import imagecodecs
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from icvit.errors import require
from icvit.packing.readers import gdal
from icvit.packing.readers.base import Raster, Reader, Selection, check_decodable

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
            shape = (picture.height, picture.width, PNG_PLANES[colour_type])
        dtype = np.dtype("uint16" if depth == 16 else "uint8")
        check_decodable(shape, dtype)

        def read(selection: Selection) -> np.ndarray:
            with PngImageFile(path) as picture:
                picture.verify()  # decoding alone does not look at the checksums
            if depth == 16:  # Pillow cuts 16-bit colour to 8 bits
                pixels = imagecodecs.png_decode(path.read_bytes())
            else:
                with PngImageFile(path) as picture:
                    pixels = np.asarray(picture, dtype)
            return np.atleast_3d(pixels)[selection]

        yield [Raster("YXS", shape, dtype, read)]


class Jpeg(Reader):
    name = "JPEG"
    suffixes, signatures = (".jpg", ".jpeg"), (b"\xff\xd8",)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        with JpegImageFile(path) as picture:
            shape = (picture.height, picture.width, len(picture.getbands()))
        dtype = np.dtype("uint8")
        check_decodable(shape, dtype)

        def read(selection: Selection) -> np.ndarray:
            with JpegImageFile(path) as picture:
                return np.atleast_3d(np.asarray(picture))[selection]

        yield [Raster("YXS", shape, dtype, read)]


class Jpeg2000(Reader):
    name = "JPEG 2000"
    suffixes, signatures = (".jp2",), (b"\0\0\0\x0cjP  ",)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        """Through GDAL, which can decode a window of a Sentinel-2 band without the rest."""
        require(find_spec("rasterio"), "JPEG 2000 needs rasterio. Run: pip install rasterio")
        with gdal.open_dataset(path, "JP2OpenJPEG") as file:

            def read(selection: Selection) -> np.ndarray:
                bands, rows, columns = selection
                return file.read(window=((rows.start, rows.stop), (columns.start, columns.stop)))[bands]

            shape, dtype = (file.count, *file.shape), np.dtype(file.dtypes[0])
            yield [Raster("SYX", shape, dtype, read, nodata=file.nodata, placement=gdal.placement_of(file))]
