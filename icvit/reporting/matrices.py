"""Matrices as coloured tables or, where they are too large to read, as pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from icvit.reporting.pictures import png

MAX_TABLE_SIDE = 24


class Cell(NamedTuple):
    text: str
    background: str
    dark: bool


@dataclass
class Matrix:
    title: str
    note: str
    names: Sequence[str]
    cells: list[list[Cell]] = field(default_factory=list)
    uri: str = ""


def confusion_matrix(counts: Sequence[Sequence[int]], classes: Sequence[str]) -> Matrix:
    values = np.array(counts)
    shares = values / values.sum(axis=1, keepdims=True).clip(min=1)
    note = "Rows are true classes and columns predictions. Colour is the share of the row."
    return _filled(Matrix("Confusion matrix", note, classes), values, "d", shares, "Blues")


def correlation_matrix(title: str, note: str, values: np.ndarray, channels: Sequence[str]) -> Matrix:
    return _filled(Matrix(title, note, channels), values, "z.2f", (values + 1) / 2, "RdBu")


def _filled(matrix: Matrix, values: np.ndarray, number_format: str, shades: np.ndarray, colour_map: str) -> Matrix:
    if len(values) > MAX_TABLE_SIDE:
        matrix.uri = png(shades, colour_map)
        return matrix
    for row, colours in zip(values, matplotlib.colormaps[colour_map](shades), strict=True):
        pairs = zip(row, colours, strict=True)
        matrix.cells.append([Cell(format(value, number_format), to_hex(c), c[:3].mean() < 0.5) for value, c in pairs])
    return matrix
