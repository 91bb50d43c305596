"""Errors that are shown to the user as a message, without a traceback."""

import difflib
import re
import sys
from collections.abc import Iterable

TOO_MANY_FILES = "Too many files are open. Raise the limit with `ulimit -n 4096`, or lower data.workers."
OUT_OF_MEMORY = "Try train.recompute=full, or a lower data.seq_length, data.max_pixels or train.micro_batch."
NO_QUANTIZER = "peft=qlora needs bitsandbytes; pip install 'vlmkit[qlora]'"
# By what the system, torch or NCCL says.
_WAYS_OUT = {
    "too many open files|items of ancdata": TOO_MANY_FILES,
    "shared memory|/dev/shm": "Shared memory has run out. Clear /dev/shm, or start the container with --shm-size=8g.",
    "dataloader worker.*(killed|exited)": "A data worker died, as one does when the host's memory runs out. "
    "Ask for more, or lower data.workers or data.max_pixels.",
    "out of memory|(can't|cannot) allocate memory": OUT_OF_MEMORY,
    "no space left|quota exceeded": "The disk is full. Make room, and the same command goes on from the last save.",
    "can't start new thread|resource temporarily unavailable": "Too many processes are running. "
    "Raise the limit with `ulimit -u`, or lower data.workers.",
    "address already in use": "Another job has the port. Set another launcher.master_port.",
}


class RunError(Exception):
    """A run or a check failed."""

    exit_status = 1

    def show(self) -> int:
        """Print it, and return the exit status."""
        print(f"error: {self}", file=sys.stderr, flush=True)
        return self.exit_status


class InputError(RunError):
    """Bad usage, config or input. The message says what was found, where, and the way out."""

    exit_status = 2


class BadSamples(InputError):
    """All ranks raise this at one place, before a step has changed anything, so the run can still be saved."""


def way_out(error: BaseException) -> str | None:
    """For a library's error that comes of the machine's state."""
    return next((advice for signs, advice in _WAYS_OUT.items() if re.search(signs, str(error), re.IGNORECASE)), None)


def alternatives(values: Iterable[object]) -> str:
    """Return "1, 2 or 4"."""
    *others, last = [str(value) for value in values]
    return f"{', '.join(others)} or {last}" if others else last


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return the nearest known name as a question, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(typed, names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"use {alternatives(names)}"


def one_line(error: BaseException) -> str:
    """What a library said, to be quoted in a message."""
    return " ".join(str(error).split())[:300]
