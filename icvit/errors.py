"""Errors that the user can fix, shown without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the user's files or settings. The message names the file or key, the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def explaining_memory_errors(remedy: str) -> Iterator[None]:
    """torch reports a shortage as a RuntimeError, in other words for each device."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        words = re.search("out of memory|allocate memory|bad_alloc", str(error))
        if isinstance(error, MemoryError) or words:
            device = "The GPU" if "CUDA" in str(error) else "This process"
            raise UserError(f"{device} has run out of memory. {remedy}") from error
        raise


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def listed(names: Sequence[object], most: int = 5) -> str:
    return ", ".join(f"'{name}'" for name in names[:most]) + (", ..." if len(names) > most else "")


def suggest(typed: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(typed, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
