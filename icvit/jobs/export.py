"""`icvit export`: a run's model alone, in a file that describes itself."""

from pathlib import Path

from icvit.console import say
from icvit.errors import require
from icvit.weights.store import EXPORT_FILE, load_weights


def export(weights: str | Path, *, out: str | Path, size: int | None = None) -> Path:
    """Write `weights` to the folder `out`, with the position table resized for `size` pixels if that is given."""
    loaded, out = load_weights(weights), Path(out).expanduser()
    loaded.model()  # refuses weights that are not whole
    if size is not None:
        loaded = loaded.resized(size, "--size")
    require(
        not (out / EXPORT_FILE).exists() or load_weights(out / EXPORT_FILE).fingerprint == loaded.fingerprint,
        f"{out} already holds other weights. Choose another --out, or delete it first.",
    )
    loaded.save(out)
    say(f"Exported to {out}")
    return out
