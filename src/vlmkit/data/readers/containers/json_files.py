"""Read a file's records as a stream: JSON Lines, or one JSON array."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.paths import MAX_RECORD_CHARACTERS
from vlmkit.data.readers.containers.streams import check_decoded, open_text
from vlmkit.data.readers.record import DECODER, BrokenFile, RawSample, Record, TableHints, parse_json

_BLOCK = 2**16
_TOO_LONG = f"is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters; keep large media in files of their own"
_CUT_SHORT = "the file ends before its JSON does; it may have been cut short"
_SPACE = re.compile(r"\s*")
_BLANK = " \t\n\f\x1a\ufeff\xa0"  # Also a BOM, which joining files leaves at the start of a line.


@dataclass(frozen=True)
class JsonRecord(Record):
    text: str

    def read(self) -> RawSample:
        check_decoded(self.text)
        return RawSample(parse_json(self.text, "each line must be one whole JSON object"))


def spans_lines(path: Path) -> bool:
    """Whether the file is an array or indented objects, rather than an object on each line."""
    with open_text(path) as stream:
        return bool(re.match(r"\s*(\[|\{\s*?\n)", stream.read(_BLOCK)))


def read_lines(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    file = str(path)
    with open_text(path) as stream:
        for number in itertools.count(1):
            line = stream.readline(MAX_RECORD_CHARACTERS + 1)
            if not line:
                return
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                yield Problem(file, number, _TOO_LONG)
                while line and not line.endswith("\n"):
                    line = stream.readline(_BLOCK)
            elif text := line.strip(_BLANK):
                yield JsonRecord(file, number, 0, len(text), text)


class Scanner:
    """Takes JSON values from a stream one by one. No streaming parser tells the line that a value starts on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at = stream, "", 0
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not a space, or "" at the end."""
        while True:
            self.advance(len(_SPACE.match(self._text, self._at)[0]))  # type: ignore[index]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def advance(self, count: int = 1) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise SampleError(f"not JSON (expecting {character}); mend it" if self.peek() else _CUT_SHORT)
        self.advance()

    def value(self) -> str:
        while True:
            try:
                end = DECODER.raw_decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("-Infinity")
                if unfinished and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise SampleError(_TOO_LONG) from None
                if unfinished and self._read_more():
                    continue
                self.advance(error.pos - self._at)
                raise SampleError(f"not JSON ({error.msg.removesuffix(' at')}); mend it") from None
            except (ValueError, RecursionError):
                raise SampleError("its JSON is nested too deeply, or holds an endless number; mend it") from None
            text = self._text[self._at : end]
            self.advance(len(text))
            return text

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = self._stream.read(min(max(_BLOCK, len(rest)), max(1, MAX_RECORD_CHARACTERS + 1 - len(rest))))
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)


def read_array(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    """A syntax error is the last thing read, as nothing tells where the next entry starts."""
    with open_text(path) as stream:
        scanner = Scanner(stream)
        in_array = scanner.peek() == "["
        scanner.advance(in_array)
        try:
            for entry in itertools.count(1):
                if scanner.peek() in ("]", ""):
                    break
                line, text = scanner.line, scanner.value()
                yield JsonRecord(str(path), line, entry, len(text), text)
                if scanner.peek() == ",":
                    scanner.advance()
            if in_array and not scanner.peek():
                raise SampleError(_CUT_SHORT)
            scanner.advance(in_array)
            if scanner.peek():
                raise SampleError("text follows the end of the array; keep one array, or one object on each line")
        except SampleError as error:
            yield BrokenFile(str(path), scanner.line, f"{error}. Nothing after this can be read")
