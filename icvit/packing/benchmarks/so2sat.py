"""So2Sat LCZ42, version 2: Sentinel-1 and Sentinel-2 patches as rows of three HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from icvit.errors import require
from icvit.packing.benchmarks.downloads import expect
from icvit.packing.entries import Entry
from icvit.packing.origins import File, blaming
from icvit.packing.readers.base import Raster, Selection

FILES = {"train": "training.h5", "val": "validation.h5", "test": "testing.h5"}
SENSORS = {
    "sen1": ("vh_real", "vh_imag", "vv_real", "vv_imag", "vh_lee", "vv_lee", "cov_real", "cov_imag"),
    "sen2": ("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8a", "B11", "B12"),
}
CHANNELS = (*SENSORS["sen1"], *SENSORS["sen2"])
CLASSES = (
    *(f"{density} {height}-rise" for density in ("compact", "open") for height in ("high", "mid", "low")),
    *("lightweight low-rise", "large low-rise", "sparsely built", "heavy industry", "dense trees", "scattered trees"),
    *("bush or scrub", "low plants", "bare rock or paved", "bare soil or sand", "water"),
)


@dataclass(frozen=True, slots=True)
class Patch:
    """A row of a file, as float32. The file is opened for each read, so no handle crosses into a worker."""

    path: str
    row: int
    sides: tuple[int, int]
    file_stamp: str

    def __str__(self) -> str:
        return f"{self.path}, row {self.row}"

    def stamp(self) -> str:
        return self.file_stamp

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        yield [Raster("YXC", (*self.sides, len(CHANNELS)), np.dtype("float32"), self._read)]

    def _read(self, selection: Selection) -> np.ndarray:
        with _open(self.path) as file:
            return np.concatenate([file[sensor][self.row] for sensor in SENSORS], -1, dtype=np.float32)[selection]


def list_so2sat(root: Path) -> list[tuple[str, list[Entry]]]:
    require(find_spec("h5py"), "So2Sat needs h5py. Run: pip install h5py")
    advice = f"Name the folder that holds {', '.join(FILES.values())} of version 2; version 1 has no test file."
    paths, entries = {split: expect(root / name, advice).absolute() for split, name in FILES.items()}, []
    for split, path in paths.items():
        (labels, sides), stamp = _read_labels(path), File(str(path)).stamp()
        entries += [
            Entry(f"{path.stem}/{row}", (Patch(str(path), row, sides, stamp),), CLASSES[label], split, None, CHANNELS)
            for row, label in enumerate(labels)
        ]
    return [("", entries)]


def _read_labels(path: Path) -> tuple[list[int], tuple[int, int]]:
    """Each row's class, and the height and width of the patches."""
    with blaming(path), _open(path) as file:
        for name in (*SENSORS, "label"):
            require(name in file, f"it has no dataset `{name}`. Download So2Sat LCZ42, version 2.")
        count, sides = len(file["label"]), file["sen1"].shape[1:3]
        shapes = {name: (count, *sides, len(bands)) for name, bands in SENSORS.items()}
        for name, shape in (shapes | {"label": (count, len(CLASSES))}).items():
            require(file[name].shape == shape, f"`{name}` is {file[name].shape}, not {shape}. Download it again.")
        hot = file["label"][:] == 1
        wrong = np.flatnonzero(hot.sum(axis=1) != 1)
        require(count and not len(wrong), f"`label` is not one-hot in the rows {wrong[:5]}. Download it again.")
        return hot.argmax(axis=1).tolist(), sides


def _open(path: str | Path) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)
