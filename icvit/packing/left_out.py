"""What is passed over in listing and opening files, counted by reason so that nothing goes unsaid."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_counts: ContextVar[Counter[str] | None] = ContextVar("left_out", default=None)


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """What is noted within. Each reason completes "Left out 3 ..."."""
    counts: Counter[str] = Counter()
    token = _counts.set(counts)
    try:
        yield counts
    finally:
        _counts.reset(token)


def note(reasons: Mapping[str, int]) -> None:
    if (counts := _counts.get()) is not None:
        counts.update({reason: count for reason, count in reasons.items() if count})
