"""Errors that are shown to the user as a message, without a traceback."""

import difflib
import sys
from collections.abc import Iterable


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
