"""The explorer as one HTML file. The user's text reaches it only as data, and its policy forbids all requests."""

import base64
import gzip
import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from plotly.offline import get_plotlyjs

from icvit import __version__
from icvit.data.groups import numbered
from icvit.reporting.explorer.thumbnails import PER_SHEET, Thumbnails

SCRIPTS = ("data.js", "colours.js", "pictures.js", "cloud.js", "map.js", "panels.js", "plates.js", "main.js")
FEW_NUMBERS = 12  # so many are told apart better by a colour each than by a scale
NUMBER = r"^([-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]\d+)?)?$"  # 007 and 1E05 are names


def text_column(name: str, cells: pa.ChunkedArray, is_name: bool) -> dict[str, Any]:
    """Numbers stay text too, so that the page shows and saves them as they were."""
    codes, levels = numbered(cells)
    numeric = not is_name and len(levels) > FEW_NUMBERS and pc.all(pc.match_substring_regex(levels, NUMBER)).as_py()
    return {"name": name, "levels": levels.to_pylist(), "codes": codes, "numeric": numeric}


def shaded_column(name: str, values: np.ndarray) -> dict[str, Any]:
    """A byte for each row, which is enough to colour by."""
    low, high = np.percentile(values, [1, 99]).tolist()
    codes = (255 * (values - low) / (high - low or 1)).clip(0, 255).round().astype(np.uint8)
    return {"name": name, "low": low, "high": high, "codes": codes}


def render(title: str, content: Mapping[str, Any], thumbnails: Thumbnails | None) -> str:
    """`content` is what data.js unpacks: JSON, in which any value may be a NumPy array."""
    own, pictures = files(__package__), None
    if thumbnails:
        pictures = {key: getattr(thumbnails, key) for key in ("channels", "side", "places")} | {"perSheet": PER_SHEET}
    template = jinja2.Environment(autoescape=True).from_string((own / "page.html").read_text("utf-8"))
    return template.render(
        title=title,
        version=__version__,
        style=(own / "page.css").read_text("utf-8"),
        plotly=get_plotlyjs(),
        script="\n".join((own / name).read_text("utf-8") for name in SCRIPTS),
        content=_packed({**content, "pictures": pictures}),
        sheets=thumbnails.sheets if thumbnails else [],
    )


def _packed(content: Mapping[str, Any]) -> str:
    """In base64 of gzip: the length of the JSON, the JSON, then its arrays, each at a multiple of 4 bytes."""
    arrays = bytearray()

    def set_aside(array: np.ndarray) -> dict[str, tuple[str, int, int]]:
        fitting = ("u1", "u2") if array.dtype.kind in "iu" and array.min() >= 0 else ()
        wide = "f4" if array.dtype.kind == "f" else "i4"
        kind = next((kind for kind in fitting if array.max() <= np.iinfo(kind).max), wide)
        place = {"$array": (kind, len(arrays), array.size)}
        arrays.extend(array.astype(f"<{kind}").tobytes())
        arrays.extend(bytes(-len(arrays) % 4))
        return place

    text = json.dumps(content, default=set_aside).encode()
    text += b" " * (-len(text) % 4)
    return base64.b64encode(gzip.compress(len(text).to_bytes(4, "little") + text + arrays, 5, mtime=0)).decode()
