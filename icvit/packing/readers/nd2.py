"""Nikon ND2. Each stage position is an image."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers import planes
from icvit.packing.readers.base import Raster, Reader, check_decodable, needs, part_name, remembered


class Nd2(Reader):
    name = "ND2"
    suffixes, signatures = (".nd2",), (b"\xda\xce\xbe\x0a",)

    def recognises(self, path: Path, head: bytes) -> bool:
        first_version = head.startswith(b"\0\0\0\x0cjP  ") and path.suffix.lower() == ".nd2"
        return first_version or super().recognises(path, head)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        needs(self.name, "nd2")
        yield _rasters(path)


@remembered
def _rasters(path: Path) -> list[Raster]:
    import nd2

    with nd2.ND2File(path) as file:
        sizes, dtype, channels = dict(file.sizes), file.dtype, file.metadata.channels or []
        # The library gives zeros for a frame that was never taken, and has no public way to ask which were.
        taken = range(file.attributes.sequenceCount) if file.is_legacy else file._rdr._frame_offsets  # type: ignore[attr-defined]
        compressed = file.is_legacy or file.attributes.compressionType is not None
    height, width, count, samples = (sizes.pop(axis, 1) for axis in "YXCS")
    if compressed:
        check_decodable((count, height, width, samples), dtype)
    positions: dict[tuple[int, ...], dict[planes.Place, int]] = defaultdict(dict)
    for frame, index in enumerate(np.ndindex(*sizes.values())):
        if frame in taken:
            at = dict(zip(sizes, index, strict=True))
            place = planes.Place(at.pop("T", 0), at.pop("Z", 0), 0)
            positions[tuple(at.values())][place] = frame
    in_turn = threading.Lock()

    def read(frame: int, rows: slice, columns: slice) -> np.ndarray:
        """A frame holds all channels, and colours as blue, green, red. It is mapped only while the file is open."""
        with in_turn, file:
            window = file.read_frame(frame).reshape(count, height, width, samples)[:, rows, columns, ::-1]
            return window.transpose(0, 3, 1, 2).copy().reshape(-1, *window.shape[1:3]).transpose(1, 2, 0)

    names, placement = tuple(channel.channel.name for channel in channels), UNSTATED
    if channels and channels[0].volume.axesCalibrated[0]:
        placement = Placement.of_lengths(*channels[0].volume.axesCalibration[1::-1])
    axes = "TZQYXC" if samples == 1 else "TZCYXS"
    images = [planes.assemble(found, 1, (height, width, count * samples), dtype, read) for found in positions.values()]
    images = [
        image and replace(image, axes=axes, channels=names, part=part_name(number, len(images)), placement=placement)
        for number, image in enumerate(images)
    ]
    return planes.finished(images, len(images))
