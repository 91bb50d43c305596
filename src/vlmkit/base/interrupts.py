"""What this process knows of signals and of its own progress. Imports no torch."""

import contextlib
import ctypes
import faulthandler
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_SET_PARENT_DEATH_SIGNAL = 1
_STDERR = 2


@contextlib.contextmanager
def handling(numbers: tuple[signal.Signals, ...], handler: Callable[[int, Any], None] | int) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


class StopRequest:
    """A signal that was noted, to be acted on when a step ends."""

    number = 0

    def note(self, number: int, frame: Any = None) -> None:
        if number == self.number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.number = number


class Heartbeat:
    """Tells a watcher when the next sign of progress is due."""

    deadline = math.inf

    def beat(self, seconds: float) -> None:
        if seconds:  # None are due where train.stall_seconds is 0.
            self.deadline = time.monotonic() + seconds
            faulthandler.dump_traceback_later(seconds, file=_STDERR)  # Works also while a stuck call holds the GIL.

    def rest(self) -> None:
        self.deadline = math.inf
        faulthandler.cancel_dump_traceback_later()


stop_request, heartbeat = StopRequest(), Heartbeat()
_shielding = threading.Event()


@contextlib.contextmanager
def shielded_workers() -> Iterator[None]:
    """Slurm signals every process of a job, and a data worker that died of it would fail the step before the save."""
    _shielding.set()
    try:
        yield
    finally:
        _shielding.clear()


def _shield() -> None:
    if _shielding.is_set():
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # torch would replace a handler.
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


os.register_at_fork(after_in_child=_shield)
