"""`icvit predict` for segmentation: a map of each image, of its size and in its place."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from icvit import distributed, hardware
from icvit.api.arrays import require_units
from icvit.api.model import Model, open_model
from icvit.commands.predict_request import PredictRequest
from icvit.console import progress, say
from icvit.errors import UserError, require
from icvit.exporting import rasters
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.maps import class_values, label_strips
from icvit.inference.scenes import ListedScene, list_files, list_samples
from icvit.inference.tiling import Scene
from icvit.models.kernels import use_kernel
from icvit.packing.entries import digest
from icvit.packing.placement import IN_METRES
from icvit.packing.readers.base import image_suffixes

SUFFIXES = (".tif", ".tiff")
OTHER_FORMATS = (".csv", ".parquet", ".gpkg", ".shp", ".geojson")  # beside those of images
JUDGED_ROWS = 64  # across the middle of the first image, by which its units are judged before the job starts
LONGEST_NAME = 200
MOST_RESCALING = 1.5


class Map(NamedTuple):
    scene: ListedScene
    path: Path
    geo_tags: list[rasters.Tag]
    mark: str  # of all that decides its pixels


class MapsJob:
    """Maps that exist are kept, so an interrupted job goes on with the image that it was at."""

    def __init__(self, request: PredictRequest) -> None:
        weights, data, out, config = request.weights, request.data, request.out, request.config
        place, self.single = request.place, out.suffix.lower() in SUFFIXES
        require(
            self.single or not (out.is_file() or out.suffix.lower() in (*OTHER_FORMATS, *image_suffixes())),
            f"{weights.address} predicts a class for every pixel. --out {out} must end in .tif, or be a folder.",
        )
        require(
            not (place.is_dir() and out.resolve().is_relative_to(place.resolve())),
            f"--out {out} lies in {data}, where its maps would later pass for images. Choose a place outside it.",
        )
        if request.is_packed:
            self.model = request.model_on_shards()
            scenes = list_samples(self.model.source, self.model.channels)
        else:
            self.model, scenes = _open_files(request)
        require(not self.single or len(scenes) == 1, f"{data} has {len(scenes):,} images. Give a folder as --out.")
        if not config.any_pixel_size:
            _check_pixel_sizes(scenes, weights.description.sources[self.model.trained_source].pixel_sizes or {})
        self.out, self.overlap, model = out, config.overlap, self.model
        how = weights.fingerprint, model.trained_source, model.channels, model.preprocessing, self.overlap
        self.maps = []
        for scene, name in zip(scenes, _names([scene.id for scene in scenes]), strict=True):
            tags = rasters.copied_geo_tags(scene.files, scene.placement) or rasters.geo_tags_for(scene.placement)
            path = out if self.single else out / f"{name}{'' if tags else '.ome'}.tif"
            self.maps.append(Map(scene, path, tags, digest(*how, config.features.levels, scene.stamp)))
        self.missing = [each for each in self.maps if not _is_written(each, request.overwrite)]

    def run(self) -> None:
        distributed.barrier()  # all have looked before any writes
        mine = self.missing[distributed.rank() :: distributed.world_size()]
        pixels = sum(height * width for height, width in (each.scene.shape for each in mine))
        strips = label_strips(self.model, self._scenes(mine), pixels, self.overlap)
        with progress("Mapping rows", sum(each.scene.shape[0] for each in mine)) as advance:
            for each in mine:
                self._write(each, strips, advance)
        distributed.barrier()
        kept = f" {len(self.maps) - len(self.missing):,} more were there already." * (self.maps != self.missing)
        maps = f"{len(self.missing):,} map{'s' * (len(self.missing) != 1)}"
        written = f"Wrote {self.out}" if self.single else f"Wrote {maps} to {self.out}.{kept}"
        say(written if self.missing else f"{self.out} already holds these predictions.")

    def _scenes(self, maps: Sequence[Map]) -> Iterator[Scene]:
        for each in maps:
            with each.scene.open() as scene:
                yield replace(scene, nodata=self._nodata(each.scene))

    def _nodata(self, scene: ListedScene) -> float | None:
        return self.model.nodata if scene.nodata is None else scene.nodata

    def _write(self, each: Map, strips: Iterator[tuple[Scene, np.ndarray]], advance: Callable[[int], None]) -> None:
        scene, given = each.scene, self._nodata(each.scene)
        values, nodata = class_values(self.model.classes, given)

        def own_strips() -> Iterator[np.ndarray]:
            left = scene.shape[0]
            while left:
                _, labels = next(strips)
                left -= len(labels)
                advance(len(labels))
                yield values[labels]

        stated = nodata if scene.may_lack_pixels or given is not None else None
        rasters.write_map(
            each.path, own_strips(), scene.shape, values.dtype, stated, scene.placement, each.geo_tags, each.mark
        )


def _open_files(request: PredictRequest) -> tuple[FrozenModel, list[ListedScene]]:
    """Nothing is packed: a scene is read where it lies."""
    config, device = request.config, request.device
    scenes, names = list_files(*request.listing())
    opened = open_model(request.weights, config, names, config.stats, config.source)
    scenes = [replace(scene, open=partial(_open_judged, scene, opened)) for scene in scenes]
    with scenes[0].open() as first:
        first.read(slice(first.height // 2, min(first.height // 2 + JUDGED_ROWS, first.height)))
    use_kernel(config.attention, device)
    opened.to(device, hardware.weight_dtype(hardware.pick_precision(config.precision, device)))
    return opened.inference, scenes


@contextmanager
def _open_judged(listed: ListedScene, model: Model) -> Iterator[Scene]:
    """The first rows read that hold data must be in the trained units, as any file of a folder may be rescaled."""
    statistics, dtype = model.inference.statistics, model.trained_dtype
    nodata, judged = model.inference.nodata if listed.nodata is None else listed.nodata, False

    def read(rows: slice) -> np.ndarray:
        nonlocal judged
        pixels = scene.read(rows)
        if statistics and dtype and not judged:
            try:
                judged = require_units([pixels], statistics, dtype, nodata)
            except UserError as error:
                raise UserError(f"{listed.id}: {error}") from None
        return pixels

    with listed.open() as scene:
        yield replace(scene, read=read)


def _check_pixel_sizes(scenes: Sequence[ListedScene], trained: dict[str, list[float]]) -> None:
    """`trained` has the least and the greatest side in each unit."""
    ends = [side * IN_METRES[unit] for unit in trained.keys() & IN_METRES.keys() for side in trained[unit]]
    known = ", ".join(
        " to ".join(dict.fromkeys(f"{side:.4g}" for side in sides)) + f" {unit}" for unit, sides in trained.items()
    )
    for scene in scenes:
        if ends and (sides := scene.placement.pixel_size) and (unit := scene.placement.unit) in IN_METRES:
            require(
                min(ends) / MOST_RESCALING <= sides[0] * IN_METRES[unit] <= max(ends) * MOST_RESCALING,
                f"{scene.id} has pixels of {sides[0]:.4g} {unit}, and the model was trained on {known}, so "
                "everything would look another size to it. Resample the image, or give any_pixel_size=true.",
            )


def _names(ids: Sequence[str]) -> list[str]:
    """Each image's path below the folder that all share, as one file name."""
    images = [name.partition(";")[0] + "".join(re.findall(r"#[^;]*$", name) if ";" in name else []) for name in ids]
    levels = zip(*(PurePosixPath(image).parts[:-1] for image in images), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    paths = ("_".join(PurePosixPath(image).parts[shared:]) for image in images)
    stems = (re.sub(r"(\.ome)?\.[A-Za-z]\w{1,3}(?=#|$)", "", path) for path in paths)
    names = [re.sub(r"[^\w.+-]+", "_", stem)[-LONGEST_NAME:].lstrip("._") or "map" for stem in stems]
    uses = Counter(map(str.casefold, names))
    return [
        name if uses[name.casefold()] == 1 else f"{name}-{digest(id)[:8]}" for name, id in zip(names, ids, strict=True)
    ]


def _is_written(each: Map, overwrite: bool) -> bool:
    """Refuses a file that this job may not replace."""
    if not each.path.exists():
        return False
    mark = rasters.mark_in(each.path)
    require(mark, f"{each.path} exists and icvit did not write it. Choose another --out.")
    require(
        mark == each.mark or overwrite,
        f"{each.path} maps another image, or with another model or settings. "
        "Choose another --out, or replace it with --overwrite.",
    )
    return mark == each.mark
