"""This process as a whole: its signals, its signs of progress, and changes to it that are undone. Imports no torch."""

import contextlib
import ctypes
import faulthandler
import logging
import math
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SET_PARENT_DEATH_SIGNAL = 1
_STDERR = 2
# Transformer Engine sets this once, as it loads, and reads it whenever it compiles a kernel.
_SET_FOR_GOOD = "NVTE_CUDA_INCLUDE_DIR"


@contextlib.contextmanager
def handling(numbers: tuple[signal.Signals, ...], handler: Callable[[int, Any], None] | int) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As `nohup` leaves it.
        numbers = tuple(number for number in numbers if number != signal.SIGHUP)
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


@contextlib.contextmanager
def changed(names: MutableMapping[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    """Set some entries of `os.environ`, or of a module's `vars`."""
    earlier = {name: names[name] for name in changes if name in names}
    names.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - earlier.keys():
            names.pop(name, None)
        names.update(earlier)


@contextlib.contextmanager
def left_as_found() -> Iterator[None]:
    """Around a library call: undo what it, or a library that it uses, sets for the whole process."""
    import numpy as np

    variables, blocked = dict(os.environ), _blocked_modules()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    log_handlers = list(logging.root.handlers)
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(logging.root.setLevel, logging.root.level)
        try:
            yield
        finally:
            for name in os.environ.keys() - variables.keys() - {_SET_FOR_GOOD}:
                del os.environ[name]
            os.environ.update(variables)
            for name in _blocked_modules() - blocked:
                del sys.modules[name]
            for number, handler in handlers.items():
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)
            logging.root.handlers[:] = log_handlers


def _blocked_modules() -> set[str]:
    return {name for name, module in sys.modules.copy().items() if module is None}
