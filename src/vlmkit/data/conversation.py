"""A conversation, whatever file it came from."""

import json
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from megatron.energon import Sample, edataclass


class SampleError(Exception):
    """Why one sample cannot be used, and the way out."""


@dataclass(frozen=True)
class Problem:
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


class Turn(TypedDict):
    role: Literal["system", "user", "assistant"]
    parts: list[str | None]  # Text, or None where an image goes.


@edataclass
class Conversation(Sample):
    """The Energon sample type that our task encoders take."""

    turns: list[Turn]
    images: list[str]  # Absolute paths, in the order of their places in the turns.
    file: str
    line: int

    def problem(self, error: SampleError) -> Problem:
        return Problem(self.file, self.line, str(error))

    def to_record(self) -> bytes:
        return json.dumps({"turns": self.turns, "images": self.images, "file": self.file, "line": self.line}).encode()


def conversation(turns: list[Turn], images: list[str], file: str, line: int) -> Conversation:
    fields: dict[str, Any] = {"__key__": f"{file}:{line}", "__restore_key__": ()}
    return Conversation(turns=turns, images=images, file=file, line=line, **fields)
