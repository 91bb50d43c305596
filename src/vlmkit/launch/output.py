"""Where a process's text goes: libraries' to a log, and ours to the user and to a file that others follow."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, cast

from vlmkit.base.text import Console


@contextlib.contextmanager
def output_to(log: Path) -> Iterator[None]:
    """Send what libraries print, from Python or C, to a file."""
    streams = (sys.stdout, sys.stderr)
    originals = {number: os.dup(number) for number in (1, 2)}
    with log.open("a") as file:
        try:
            for stream, number in zip(streams, originals, strict=True):
                stream.flush()
                os.dup2(file.fileno(), number)
            yield
        finally:
            for stream, (number, original) in zip(streams, originals.items(), strict=True):
                with contextlib.suppress(OSError):
                    stream.flush()
                os.dup2(original, number)
                os.close(original)


def copy_of(stream: TextIO) -> TextIO:
    """Return a stream that leads where this one does now, also after `output_to`."""
    return os.fdopen(os.dup(stream.fileno()), "w", errors="backslashreplace")


@contextlib.contextmanager
def quiet_console(stream: TextIO) -> Iterator[Console]:
    """Only what is said to the console is seen, and not what libraries print."""
    with copy_of(stream) as out, output_to(Path(os.devnull)):
        yield Console(out, interactive=out.isatty())


def show(text: str, stream: TextIO) -> None:
    """A run outlasts its terminal, if only to save. What it says is in its folder too."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class _Tee(io.TextIOBase):
    def __init__(self, path: Path, stream: TextIO | None) -> None:
        self._path, self._stream = path, stream

    def write(self, text: str) -> int:
        if self._stream:
            show(text, self._stream)
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            return file.write(text)


def tee(path: Path, stream: TextIO | None) -> TextIO:
    return cast(TextIO, _Tee(path, stream))


class Follower:
    """Copies what is added to a file. It opens the file each time, as NFS shows another node's writes only then."""

    def __init__(self, path: Path, show: Callable[[str], object]) -> None:
        self._path, self._show, self._place = path, show, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._place)
            self._show(self._decoder.decode(file.read()))
            self._place = file.tell()
