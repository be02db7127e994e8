"""Requests to stop. A signal only leaves a note, and the loop acts on it between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Slurm warns of the time limit with SIGUSR2. Where several came the last of these counts, so that a cancel wins.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGUSR2", "SIGINT", "SIGTERM") if hasattr(signal, name))


class Stopped(SystemExit):
    """The run was asked to stop, and has saved. The program exits as one killed by that signal would."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(128 + cause)
        self.cause = cause


@dataclass
class StopRequest:
    urgency: int = 0  # 0 for none, else 1 + the signal's place in STOP_SIGNALS

    def note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self.urgency > STOP_SIGNALS.index(number):
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.urgency = max(self.urgency, 1 + STOP_SIGNALS.index(number))


@contextmanager
def listening() -> Iterator[StopRequest]:
    request = StopRequest()
    heard = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request.note) for number in heard}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
