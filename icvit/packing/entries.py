"""An entry of a listing: one image's files, label and metadata."""

import hashlib
from dataclasses import dataclass, field

from icvit.packing.origins import Origin


@dataclass(frozen=True, slots=True)
class Entry:
    """One image as the user lists it. It becomes one sample, or one for each series, plane and tile."""

    id: str
    origins: tuple[Origin, ...]  # their channels follow one another
    label: str | None = None
    split: str | None = None  # train, val or test
    group: str | None = None  # never in two splits; without one, the image is its own group
    channels: tuple[str, ...] = ()  # a name for each channel, or for each origin
    centre: tuple[int, int] | None = None  # (y, x) of a crop
    columns: dict[str, str] = field(default_factory=dict)
    fault: str | None = None  # what the listing found wrong, to be reported with the unreadable files
    target: float | Origin | None = None  # what `--target` names: a number, or a label raster
    mask: Origin | None = None  # what `--objects` names. Its column `object` says which one the entry is

    @property
    def image(self) -> str:
        """The id that all crops of one image share."""
        return self.id.rpartition("#")[0] if self.centre else self.id

    @property
    def raster(self) -> Origin | None:
        return None if isinstance(self.target, int | float) else self.target

    def stamp(self) -> str:
        """Changes when the files or what is said about them do."""
        files = [origin.stamp() for origin in (*self.origins, self.mask) if origin]
        target = [] if self.target is None else [self.raster.stamp() if self.raster else self.target]
        return digest(self.id, files, self.label, self.split, self.group, self.channels, self.columns, *target)


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
