"""A reader in one file: a signature, then the rows of one plane as JSON."""

import json
from contextlib import contextmanager

import numpy as np

from icvit.packing.readers.base import Raster, Reader


class Toy(Reader):
    name, suffixes, signatures = "toy", (".toy",), (b"TOY",)

    @contextmanager
    def open(self, path):
        pixels = np.array(json.loads(path.read_bytes()[3:]), np.uint16)
        yield [Raster("YX", pixels.shape, pixels.dtype, pixels.__getitem__, channels=("toy",))]
