"""What held_lock.py has its workers do. They cannot import a script."""

import threading

LOCK = threading.Lock()


def echo(number):
    with LOCK:
        return number
