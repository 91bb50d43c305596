"""One sample as its file holds it, not yet parsed: cheap to read in order, and to hand to another process."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from vlmkit.data.conversation import Problem, SampleError, ShardPart


class BrokenFile(Problem):
    """An unknown number of samples cannot be reached, so this is not one that `data.on_error=skip` can count."""


@dataclass(frozen=True)
class RawSample:
    fields: Any
    parts: dict[str, ShardPart]  # The files that lie beside the fields, in a shard.
    format: str | None = None  # Where the container knows it.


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
        raise SampleError(f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); {advice}") from None
    except (ValueError, RecursionError):
        raise SampleError(f"its JSON is nested too deeply, or holds an endless number; {advice}") from None
