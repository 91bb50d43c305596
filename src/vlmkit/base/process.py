"""Changes to the whole process, as contexts that undo them. Imports no torch."""

import contextlib
import logging
import os
import random
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

# Transformer Engine sets this once, as it loads, and reads it whenever it compiles a kernel.
_SET_FOR_GOOD = "NVTE_CUDA_INCLUDE_DIR"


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
