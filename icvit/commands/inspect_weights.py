"""`icvit inspect` for weights: their architecture, sources and recipe."""

from pathlib import Path
from typing import Any

from icvit.console import stdout
from icvit.weights.store import load_weights


def inspect_weights(address: str | Path) -> dict[str, Any]:
    weights = load_weights(address)
    parameters = sum(parameter.numel() for parameter in weights.model().parameters())
    about = {
        "path": weights.address,
        "model": weights.description.kind(),
        "step": weights.step,
        "parameters": parameters,
        "predicts": weights.description.target().outputs_noun if weights.description.finetuned else None,
    }
    return about | {"fingerprint": weights.fingerprint} | weights.description.to_json()


def print_weights(report: dict[str, Any]) -> None:
    backbone = report["backbone"]
    lines = [
        f"{report['path']}: {report['parameters'] / 1e6:.1f}M parameters; {report['model']}, "
        f"{backbone['width']} wide and {backbone['depth']} deep, "
        f"with {backbone['patch_size']} px patches of {backbone['image_size']} px images",
        "Recipe: " + ", ".join(f"{key} {value}" for key, value in report["recipe"].items()),
        f"Input scaling: {report['normalize'] if report['sources'] else 'not recorded; choose it with stats='}",
    ]
    for source in report["sources"]:
        channels = ", ".join(channel["name"] for channel in source["channels"])
        classes = f"; {report['predicts']} {', '.join(source['classes'])}" if source["classes"] else ""
        lines.append(
            f"  {source['name']}: {source['samples']:,} {source['dtype']} images; channels {channels}{classes}"
        )
    stdout.print("\n".join(lines), soft_wrap=True)
