"""The figures of one model on one source's images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from icvit.api.dataset import ShardDataset
from icvit.api.model import Model
from icvit.errors import require
from icvit.reporting import activations
from icvit.reporting.matrices import Matrix, correlation_matrix
from icvit.reporting.pictures import Chart, bar_chart, png, scatter_chart, stretch
from icvit.reporting.predictions import Maps, caption, draw_maps

FLOP_BUDGET = {"cpu": 2e12, "cuda": 2e14}  # for the map: some seconds
MIN_IMAGES, MAX_IMAGES = 16, 400  # on the map
MEASURED_IMAGES = 64  # for correlations and importance
SHOWN_IMAGES, SHOWN_CHANNELS = 4, 16
CORRELATIONS = (
    ("Correlation of tokens", "Between channels' patches at the same place, before the first block."),
    ("Correlation of features", "Between channels' features of the same image, after the last block."),
)


@dataclass
class Example:
    """An image's planes, attention maps and patch PCA: a picture a channel, or one where the model fuses them."""

    id: str
    label: str | None
    planes: list[str]
    attention: list[str]
    components: list[str]


@dataclass
class Figures:
    source: str
    channels: list[str]
    examples: list[Example]
    charts: list[Chart] = field(default_factory=list)
    matrices: list[Matrix] = field(default_factory=list)
    maps: Maps | None = None


@torch.no_grad()
def draw_figures(model: Model, dataset: ShardDataset) -> Figures:
    chosen = _choose(model, dataset)
    if model.inference.target.per_pixel:  # the other figures would show it whole images, at a scale that it never saw
        return Figures(dataset.source.name, dataset.channels, [], maps=draw_maps(model, dataset.rows.take(chosen)))
    labels = dataset.rows["label"].take(chosen).to_pylist()
    figures = Figures(dataset.source.name, dataset.channels, _examples(model, dataset, chosen, labels))

    def images(count: int) -> Iterator[Tensor]:
        """Read when they are needed, as they may be large."""
        return (dataset[index]["image"] for index in chosen[:count])

    features = np.concatenate([model.embed([image]) for image in images(MAX_IMAGES)])
    require(np.isfinite(features).all(), f"The features of {dataset.source.name} are not all finite.")
    if len(features) >= 8 and np.ptp(features, axis=0).any():
        note = f"t-SNE of {len(features)} images' features. Neighbours are alike; distances mean little."
        figures.charts.append(scatter_chart("Embedding map", note, _tsne(features), labels))
    if alphas := {f"block {number}": alpha for number, alpha in activations.alphas(model).items()}:
        note = "The share of each block's attention that goes across channels."
        figures.charts.append(bar_chart("Learned alphas", note, alphas, ".3f"))
    if (importance := activations.channel_importance(model, images(MEASURED_IMAGES))) is not None:
        shares = dict(zip(dataset.channels, importance.tolist(), strict=True))
        figures.charts.append(bar_chart("Channel importance", "DAG's mean weight for each channel.", shares, ".1%"))
    if len(figures.examples[0].attention) > 1:
        found = activations.channel_correlations(model, images(MEASURED_IMAGES))
        for (title, note), values in zip(CORRELATIONS, found, strict=True):
            figures.matrices.append(correlation_matrix(title, note, values.numpy(), dataset.channels))
    return figures


def _choose(model: Model, dataset: ShardDataset) -> np.ndarray:
    """As many rows as the budget allows, in a seeded order. Test rows are not looked at, unless there are no others."""
    is_test = np.array(dataset.rows["split"].to_pylist()) == "test"
    rows = np.flatnonzero(~is_test | is_test.all())
    cost = len(dataset.channels) * model.description.backbone.flop(model.inference.grid**2 + 1)
    count = np.clip(FLOP_BUDGET[next(model.parameters()).device.type] // cost, MIN_IMAGES, MAX_IMAGES)
    return np.random.default_rng(0).permutation(rows)[: int(count)]


def _examples(model: Model, dataset: ShardDataset, chosen: np.ndarray, labels: Sequence[str | None]) -> list[Example]:
    """Of different classes, as far as there are any."""
    places = sorted(range(len(labels)), key=lambda place: labels[:place].count(labels[place]))[:SHOWN_IMAGES]
    samples = [dataset[chosen[place]] for place in places]
    attention, patches = zip(*(activations.attention_and_patches(model, s["image"]) for s in samples), strict=True)
    components = activations.principal_components(torch.stack(patches)[:, :SHOWN_CHANNELS]).cpu().numpy()
    colours = rearrange(stretch(components, axis=(0, 2)), "b c (h w) rgb -> b c h w rgb", h=model.inference.grid)
    examples = []
    for place, sample, weights, coloured in zip(places, samples, attention, colours, strict=True):
        planes = model.prepare([sample["image"]])[0, :SHOWN_CHANNELS].cpu().numpy()
        maps = stretch(weights[:SHOWN_CHANNELS].unflatten(1, (model.inference.grid, -1)).cpu().numpy(), axis=(1, 2))
        pictures = (
            [png(plane) for plane in stretch(planes, axis=(1, 2))],
            [png(plane, "inferno") for plane in maps],
            [png(plane) for plane in coloured],
        )
        (row,) = dataset.rows.take([chosen[place]]).to_pylist()
        examples.append(Example(sample["id"], caption(model, row, sample["image"].numpy()), *pictures))
    return examples


def _tsne(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE  # slow to import

    return TSNE(perplexity=min(30, (len(features) - 1) / 3), metric="cosine", random_state=0).fit_transform(features)
