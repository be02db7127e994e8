"""How large an image's pixels are, and where a raster lies on the ground."""

import math
from dataclasses import dataclass, replace
from typing import Self

MICROMETRE = "µm"
IN_MICROMETRES = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "um", "micron", "microns", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
    **dict.fromkeys(("å", "angstrom"), 1e-4),
}
# Of the units that a `Placement` has. A degree is measured from north to south.
IN_METRES = {MICROMETRE: 1e-6, "m": 1.0, "ft": 0.3048, "US survey foot": 0.3048, "degree": 111_200.0}


@dataclass(frozen=True, slots=True)
class Placement:
    """What a file does not state is None."""

    pixel_size: tuple[float, float] | None = None  # (y, x)
    unit: str | None = None  # of `pixel_size`: µm for a microscope; m, ft or degree for a raster
    crs: str | None = None  # EPSG:32633, or WKT where it has no code
    transform: tuple[float, ...] | None = None  # a to f of rasterio's Affine: (column, row) of a corner -> (x, y)

    @classmethod
    def of_lengths(cls, y: float | str | None, x: float | str | None, unit: str | None = MICROMETRE) -> Self:
        """A microscope's pixel, in micrometres whichever unit states it."""
        factor = IN_MICROMETRES.get((unit or "").lower(), 0)
        height, width = (float(f"{abs(float(side or 0)) * factor:.9g}") for side in (y or x, x))
        return cls((height, width), MICROMETRE) if 0 < height * width < math.inf else cls()

    @classmethod
    def on_the_ground(cls, transform: tuple[float, ...], crs: str | None, unit: str | None) -> Self:
        a, b, _, d, e, _ = transform
        return cls((math.hypot(b, e), math.hypot(a, d)), unit, crs, tuple(map(float, transform)))

    def at(self, y: int, x: int) -> Self:
        """Of a window whose first pixel is in row `y` and column `x`."""
        if self.transform is None:
            return self
        a, b, c, d, e, f = self.transform
        return replace(self, transform=(a, b, c + a * x + b * y, d, e, f + d * x + e * y))


UNSTATED = Placement()
