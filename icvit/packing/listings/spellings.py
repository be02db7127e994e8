"""Labels that differ only in how they were typed, and would be two classes."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from icvit.data.shards import SEPARATOR
from icvit.errors import require

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]\d{1,3})?")
NUMBER_WITHIN = re.compile(r"(?<![\d.])\d+(\.\d+)?(?![\d.])")


def check_one_spelling(labels: Iterable[str | None], packed: Iterable[str | None]) -> None:
    """Among new `labels`, and between them and those that a set holds already."""
    known = _single(packed)
    first = {_meaning(label): label for label in known}
    for label in _single(labels):
        other = first.setdefault(_meaning(label), label)
        require(
            other == label or label in known,
            f"The labels '{other}' and '{label}' would be two classes. Spell them alike if they are one, and else give "
            "them names that differ in more than case, spacing or the form of a number.",
        )


def _single(cells: Iterable[str | None]) -> dict[str, None]:
    labels = (label.strip() for cell in dict.fromkeys(cells) if cell for label in cell.split(SEPARATOR))
    return dict.fromkeys(filter(None, labels))


def _meaning(label: str) -> Decimal | str:
    label = unicodedata.normalize("NFKC", label).removesuffix(".")
    if NUMBER.fullmatch(label):
        return Decimal(label.replace(",", "."))
    label = NUMBER_WITHIN.sub(lambda number: f"{Decimal(number[0]).normalize():f}", label)
    # A hyphen within a name is spacing, but CD4- is not CD4, and nor is 1_10 the same as 11_0.
    spaced = re.sub(r"[\s_]+|(?<=[^\W_])-(?=[^\W\d_])", " ", label.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)
