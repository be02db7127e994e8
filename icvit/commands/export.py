"""`icvit export`: a model alone, for icvit or another library, with its description and a model card."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from icvit.console import say
from icvit.errors import require, suggest
from icvit.evaluation.results import saved_scores
from icvit.exporting import to_onnx, to_timm, to_transformers
from icvit.exporting.card import model_card
from icvit.runs.run import Run
from icvit.weights.sidecar import SIDECAR, checksum, read_sidecar, write_sidecar
from icvit.weights.store import Weights, load_weights

CARD = "README.md"
NATIVE_USAGE = "import icvit\n\nfeatures = icvit.load(FOLDER, {choice}).embed(raw)"

# For each format, what writes it and the code that loads it.
FORMATS: dict[str, tuple[Callable[[Weights, Path], None], str]] = {
    "icvit": (Weights.save, NATIVE_USAGE),
    "transformers": (to_transformers.write, to_transformers.USAGE),
    "timm": (to_timm.write, to_timm.USAGE),
    "onnx": (to_onnx.write, to_onnx.USAGE),
}


def export(weights: str | Path, *, out: str | Path, format: str = "icvit", size: int | None = None) -> Path:
    """Write `weights` to the folder `out`, with the position table resized for `size` pixels if that is given."""
    require(format in FORMATS, f"There is no format '{format}'. {suggest(format, FORMATS)}")
    loaded, out = load_weights(weights), Path(out).expanduser()
    loaded.model()  # refuses weights that are not whole
    if size is not None:
        loaded = loaded.resized(size, "--size")
    _check(loaded, format, out)
    write, usage = FORMATS[format]
    if format == "onnx" and loaded.description.finetuned:
        usage = to_onnx.finetuned_usage(loaded.description)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out if out.exists() else out.parent) as temporary:
        staged = Path(temporary)
        write(loaded, staged)
        (staged / CARD).write_text(model_card(loaded, format, usage, saved_scores(loaded, out)), encoding="utf-8")
        write_sidecar(staged, loaded.description.to_json(), format, loaded.fingerprint)
        _move_in(staged, out)
    say(f"Exported to {out}. Its {CARD} says how to load it.")
    return out


def _check(weights: Weights, library: str, out: Path) -> None:
    require(
        weights.description.finetuned is None or library in ("icvit", "onnx"),
        f"{weights.address} is {weights.description.kind()}, which {library} has no class for. Use --format onnx.",
    )
    require(not out.is_file() and not Run(out).exists(), f"--out {out} is a file or a run. Name a new folder.")
    earlier = read_sidecar(out)
    require(
        not earlier or (earlier["fingerprint"], earlier["format"]) == (weights.fingerprint, library),
        f"{out} already holds other weights, or another format. Choose another --out, or delete it first.",
    )


def _move_in(staged: Path, out: Path) -> None:
    """The sidecar goes first: it marks the other files as ours, should this be cut off and run again."""
    files = sorted(staged.iterdir(), key=lambda file: file.name != SIDECAR)
    theirs = [file.name for file in files if (out / file.name).exists() and not (out / SIDECAR).exists()]
    require(not theirs, f"{out} has its own {', '.join(theirs)}, which this would replace. Choose another --out.")
    out.mkdir(exist_ok=True)
    written = read_sidecar(out).get("files", {})
    for file in files:
        old = out / file.name
        if old.name != SIDECAR and old.exists() and checksum(old) not in (written.get(old.name), checksum(file)):
            kept = next(path for n in itertools.count(1) if not (path := old.with_stem(f"{old.stem}.{n}")).exists())
            say(f"{old.name} may have been changed since it was exported. It is kept as {old.rename(kept)}.")
        file.replace(old)
