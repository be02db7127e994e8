"""The one kind of error that is the user's to fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the user's files or settings. The message names the file or key, the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(typed: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(typed, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
