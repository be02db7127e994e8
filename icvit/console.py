"""Messages and progress, on stderr so that stdout holds results alone."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_PLAIN_LINES = 15
NAMES_SHOWN = 8

# Markup is off because messages quote users' file names and labels.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
stdout = Console(markup=False, highlight=False, emoji=False)


def speaks() -> bool:
    """Only the first of several processes writes to the user."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user something, once however many processes run."""
    if speaks():
        stderr.print(message)


@functools.cache
def say_once(message: str) -> None:
    say(message)


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


@contextmanager
def hushed() -> Iterator[None]:
    before, stderr.quiet = stderr.quiet, True
    try:
        yield
    finally:
        stderr.quiet = before


@contextmanager
def progress(title: str | None, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note=None)`, which moves a bar on a terminal and prints an occasional line elsewhere.

    With no title, it shows nothing.
    """
    if title is None:
        yield lambda count=1, note=None: None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=stderr,
        refresh_per_second=2,
        disable=not (stderr.is_terminal and speaks()),
    )
    task_id = bar.add_task(title, total=total, completed=done, note="")
    task, last_line = bar.tasks[0], time.monotonic()

    def advance(count: int = 1, note: str | None = None) -> None:
        nonlocal last_line
        bar.update(task_id, advance=count, note=note or task.fields["note"])
        if bar.disable and time.monotonic() - last_line > SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            left = "" if task.time_remaining is None else f"  {timedelta(seconds=task.time_remaining)} left"
            say(f"{title} {task.completed:.0f}/{total}{left}  {task.fields['note']}".rstrip())

    with bar:
        yield advance
