"""One sample as its file holds it, which is cheap to hand to another process, and the texts in it."""

import ast
import contextlib
import datetime
import functools
import json
import math
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self

import numpy as np

from vlmkit.data.conversation import Media, Problem, SampleError

_SURROGATE = re.compile("[\ud800-\udfff]")
_DEEPEST = 100
_STRINGS = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
_LONGEST_LITERAL = 2**20  # Characters. Python's parser takes hundreds of bytes for each.


class BrokenFile(Problem):
    """An unknown number of samples cannot be reached, so this is not one that `data.on_error=skip` can count."""


@dataclass(frozen=True)
class RawSample:
    fields: Any
    parts: dict[str, Media] = field(default_factory=dict)  # The files that lie beside the fields, in a shard.
    format: str | None = None  # Where the container knows it, and has named the fields itself.
    unread: dict[str, Any] = field(default_factory=dict)  # What such a container has besides.
    notes: tuple[str, ...] = ()
    media_columns: tuple[str, ...] = ()  # Those in which other rows of its table name media.
    is_sealed: bool = False  # Whether its media must be among its parts.


@dataclass(frozen=True)
class Record(ABC):
    file: str
    line: int
    entry: int
    size: int  # Roughly, in bytes.

    @abstractmethod
    def read(self) -> RawSample | None:
        """Return None for a sample that its dataset excludes."""

    def problem(self, error: SampleError) -> Problem:
        return Problem.at(self.file, self.line, self.entry, error)


@dataclass(frozen=True)
class ReadRecord(Record):
    """One that its reader had to take apart anyway."""

    sample: RawSample

    def read(self) -> RawSample:
        return self.sample


@dataclass(frozen=True)
class TableHints:
    """What the data keys tell about a table."""

    columns: frozenset[str] = frozenset()  # Names, as `plain_key` gives them, by which to know its header.
    sheet: str | None = None


@dataclass(frozen=True)
class Unreadable:
    """A cell that makes its sample bad, but only if it is used."""

    reason: str


class CaptionPrompt:
    """Stands for `data.caption_prompt`, which a container does not know."""


class Plain(str):
    """Text in which nothing is a mark."""


class Blank(str):
    """An empty cell of a spreadsheet, which is a missing value everywhere but in a JSON answer."""


class ClassName(str):
    """What a column of class numbers calls one."""


class Spelt(float):
    """A number that remembers how it was typed, so that the answer 3.50 is not learnt as 3.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


DECODER = json.JSONDecoder(parse_float=Spelt, strict=False)  # Not strict, so a raw tab inside a string is a tab.


def parse_json(text: str, advice: str) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        if text.startswith(("```", "//", "#")):
            raise SampleError("not JSON, but a comment or a Markdown code fence; remove it") from None
        raise SampleError(f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); {advice}") from None
    except (ValueError, RecursionError):
        raise SampleError(f"its JSON is nested too deeply, or holds an endless number; {advice}") from None


def quoted(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool) and -math.inf < value < math.inf


def as_text(value: Any) -> str:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise SampleError("holds half of a Unicode character, as a lone \\ud800 to \\udfff; remove it")
        return value
    if isinstance(value, Unreadable):
        raise SampleError(value.reason)
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if not is_number(value):
        raise SampleError(f"the content {quoted(value)} is not text; write the words that the model should see")
    if type(value) is float:  # From a column, which keeps no spelling and may have only 32 bits.
        widened = len(repr(value)) > 15 and not value.is_integer() and np.float32(value) == np.float64(value)
        return np.format_float_positional(np.float32(value) if widened else value, trim="-")
    return value.text if isinstance(value, Spelt) else str(value)


def as_json(value: Any, depth: int = 0) -> str:
    """As `json.dumps` writes it, but with accents, and with numbers as they were typed."""
    if depth > _DEEPEST:
        raise SampleError(f"has JSON that is nested more than {_DEEPEST} deep; flatten it")
    if isinstance(value, dict):
        members = (f"{as_json(str(key))}: {as_json(item, depth + 1)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(as_json(item, depth + 1) for item in value)}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return as_text(value) if is_number(value) else json.dumps(as_text(value), ensure_ascii=False)


def unpacked(value: Any, key: str) -> Any:
    """Tables often keep a list or an object as text: JSON, or what Python prints."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, f'"{key}" must hold JSON')
    except SampleError:
        if value.startswith(("[", "{")) and len(value) <= _LONGEST_LITERAL:
            faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
            with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(_STRINGS.sub(_with_comma, value))
        raise


def _with_comma(found: re.Match[str]) -> str:
    """NumPy prints a list with no commas, and Python would join its strings into one."""
    return found[0] + "," if found[2] else found[0]


def maybe_list(value: Any) -> Any:
    """Return the list that a text spells, or else the value as it is."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(SampleError):
            return listed if isinstance(listed := unpacked(value, ""), list) else value
    return value


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (str, bytes, list, dict)) and not value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_empty(value) else [value]


@functools.lru_cache(1024, typed=True)  # Each row has the same few.
def plain_key(key: Any) -> str:
    name = str(key).strip().lower()
    return name if name.isascii() else unicodedata.normalize("NFKC", name)


def by_lower_key(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields that have a value."""
    lowered = {plain_key(key): value for key, value in fields.items() if value is not None}
    if len(lowered) < len(fields) and len(lowered) < sum(value is not None for value in fields.values()):
        raise SampleError(f"has keys that differ only in case or spacing, among {quoted(list(fields))}; keep one")
    return lowered


def take_one(fields: dict[str, Any], keys: tuple[str, ...], advice: str = "keep one") -> Any:
    """Remove a value that has several possible names, and return it, or None."""
    found = [(key, fields.pop(key)) for key in keys if key in fields]
    if len(found) < 2:
        return found[0][1] if found else None
    filled = [(key, value) for key, value in found if not is_empty(value)] or found[:1]
    for key, value in filled[1:]:
        if value != filled[0][1]:
            raise SampleError(f'has both "{filled[0][0]}" and "{key}"; {advice}')
    return filled[0][1]
