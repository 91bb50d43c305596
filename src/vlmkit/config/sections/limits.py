"""Fields that carry the values that a key may take."""

from dataclasses import field
from typing import Any


def one_of(default: str | None, *choices: str) -> Any:
    return field(default=default, metadata={"choices": choices})


def at_least(minimum: float, default: float | None) -> Any:
    return field(default=default, metadata={"minimum": minimum})
