"""A class for every pixel as a target: semantic segmentation. Scores are fractions of the labelled pixels."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from icvit.data.augment.distortions import DistortConfig, Distortions, displace
from icvit.data.augment.views import Views, flip
from icvit.data.shards import UNLABELLED, Source
from icvit.models.config import ViTConfig
from icvit.models.pixel_decoder import PixelDecoder
from icvit.targets.base import Target
from icvit.targets.details import intervals, macro_f1, per_class
from icvit.targets.train_labels import TrainLabels
from icvit.targets.train_windows import TrainWindows, label_rasters

TOKENS_PER_WIDTH = 8  # in a window; with more, attention over all channels costs more than the rest of a block
MOST_GAIN = 0.75  # an exposure is multiplied by up to 1 plus or minus this
MANY_CHANNELS = 100


class Raster(Target):
    """The model sees windows of an image, with its pixels as they are stored. Classes are named by their values.

    In training the truth is (n, H, W). Maps are scored through `count`, as a split's pixels may not fit in memory.
    """

    name, measure, column = "raster", "miou", "labelled_pixels"
    truth_noun, outputs_noun = "class", "pixel classes"
    head, per_pixel = PixelDecoder, True
    fixed: ClassVar[dict[str, Any]] = {
        "augment.area": (1.0, 1.0),  # prediction never rescales
        "augment.aspect": (1.0, 1.0),
        "masking.enabled": False,  # the decoder needs every position
        "mix.strength": 0.0,
    }

    def names(self, rows: pa.Table, source: Source) -> list[str]:
        assert source.manifest.target
        return [str(value) for value in source.manifest.target.values]

    def varies(self, rows: pa.Table, source: Source, names: Sequence[str]) -> bool:
        found: set[int] = set()
        for labels in label_rasters(source, rows, names):
            found.update(np.unique(labels[labels != UNLABELLED]).tolist())
            if len(found) > 1:
                return True
        return False

    def defaults(self, sources: Sequence[Source], vit: ViTConfig, frozen: bool) -> dict[str, Any]:
        channels = [channel for source in sources for channel in source.manifest.channels]
        # Where pixels differ by as much as they measure, as in fluorescence, so do exposures. Reflectances do neither.
        contrast = np.median([c.std**2 / (c.std**2 + c.mean**2 or 1) for c in channels])
        spread = min(MOST_GAIN, 4 * float(contrast) ** 2)
        gain = {"jitter": 0.8, "brightness": round(spread, 3), "contrast": 0.0, "shift": round(spread / 2, 3)}
        many = max(len(source.channel_names) for source in sources) >= MANY_CHANNELS
        return {
            # Each step draws one subset of the channels, so a spectrum needs many steps, and they are dear.
            **({"batch_size": 8} if many else {}),
            "model.image_size": window_size(sources, vit, vit.image_size),
            "distort.slide": 0.0,  # a window lies anywhere already
            "mix.strength": 0.0,
            **{f"augment.{key}": value for key, value in gain.items()},
            # A pixel then has one value in every window. A frozen backbone cannot get used to another scaling.
            **({} if frozen else {"data.normalize": "dataset"}),
        }

    def examples(self, rows: pa.Table, size: int) -> int:
        return int((-(-rows["height"].to_numpy() // size) * -(-rows["width"].to_numpy() // size)).sum())

    def train_labels(self, source: Source, rows: pa.Table) -> TrainLabels:
        return TrainWindows(source, rows, self.names(rows, source))

    def move(self, truth: Tensor, views: Views, distortions: Distortions, config: DistortConfig) -> Tensor:
        labels = flip(truth, views.flips[:, 0])[:, None].float()
        return displace(labels, distortions, config, labels.new_full((), UNLABELLED), "nearest")[:, 0].long()

    def loss_weights(self, labels: TrainLabels, balance: bool) -> np.ndarray:
        assert isinstance(labels, TrainWindows) and labels.source.manifest.target
        counts = np.array(labels.source.manifest.target.pixels) if balance else np.ones(len(labels.classes))
        return np.where(counts > 0, counts.sum() / (np.count_nonzero(counts) * counts.clip(min=1)), 1)

    def losses(self, logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        """(n, classes, H, W) -> (n,): the mean over each window's labelled pixels."""
        losses = F.cross_entropy(logits, truth, reduction="none", ignore_index=UNLABELLED, label_smoothing=smoothing)
        return (weights[truth] * losses).sum(dim=(1, 2)) / (truth != UNLABELLED).sum(dim=(1, 2)).clamp(min=1)

    def count(self, predicted: np.ndarray, labels: np.ndarray, classes: int) -> sparse.csr_array:
        """One image's confusion matrix as a row: (1, classes²). Pixels that the image lacks are left out."""
        known = (labels != UNLABELLED) & (predicted != UNLABELLED)
        pairs = labels[known].astype(np.int64) * classes + predicted[known]
        return sparse.csr_array(np.bincount(pairs, minlength=classes**2)[None])

    def score_counts(self, counts: sparse.csr_array) -> dict[str, float]:
        """Of the rows that `count` gave. The means are over the classes that occur in the truth."""
        return pixel_scores(class_terms(counts).sum(axis=0))

    def details_of_counts(
        self, counts: sparse.csr_array, names: Sequence[str], groups: pa.ChunkedArray, seed: int
    ) -> dict[str, Any]:
        by_class = class_terms(counts)
        hits, true, predicted = by_class.sum(axis=0).reshape(3, -1)
        scores = per_class(hits, true, predicted, names)
        for name, hit, union in zip(names, hits, true + predicted - hits, strict=True):
            if name in scores:
                scores[name]["iou"] = float(hit / union)
        return {
            **self.score_counts(counts),
            "samples": counts.shape[0],
            "pixels": int(true.sum()),
            "measure": self.measure,
            **intervals(by_class, groups, seed, pixel_scores),
            "classes": list(names),
            "per_class": scores,
            "confusion": counts.sum(axis=0).reshape(len(names), -1).tolist(),  # rows are true classes
        }


def window_size(sources: Sequence[Source], vit: ViTConfig, largest: int) -> int:
    """No larger than the images, and smaller where many channels would make its tokens too many."""
    side = max(max(*source.manifest.height, *source.manifest.width) for source in sources)
    channels = max(len(source.channel_names) for source in sources)
    affordable = max(2, int((TOKENS_PER_WIDTH * vit.width / channels) ** 0.5))
    return min(largest, vit.patch_size * min(-(-side // vit.patch_size), affordable))


def class_terms(counts: sparse.csr_array) -> sparse.csr_array:
    """(n, classes²) -> (n, 3 classes): the hits, the true and the predicted pixels of each class."""
    classes = round(counts.shape[1] ** 0.5)
    true, predicted = (
        sparse.eye_array(classes, dtype=np.int64, format="csr")[of] for of in np.divmod(np.arange(classes**2), classes)
    )
    return sparse.csr_array(counts @ sparse.hstack([true * predicted, true, predicted]))


def pixel_scores(sums: np.ndarray) -> dict[str, float]:
    hits, true, predicted = sums.reshape(3, -1)
    if not true.any():  # a resample of unlabelled images
        return dict.fromkeys(("miou", "accuracy", "macro_f1"), np.nan)
    return {
        "miou": float((hits[true > 0] / (true + predicted - hits)[true > 0]).mean()),
        "accuracy": float(hits.sum() / true.sum()),
        "macro_f1": macro_f1(hits, true, predicted),
    }
