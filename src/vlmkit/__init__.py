"""Train vision-language models on Megatron-Core. docs/python.md describes these names; all others are private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlmkit.api import compose, load_model, train
    from vlmkit.base.errors import InputError, RunError
    from vlmkit.engine.steps import Loss, Objective
    from vlmkit.models.architecture import Architecture
    from vlmkit.models.family import register_family

__all__ = [
    "Architecture",
    "InputError",
    "Loss",
    "Objective",
    "RunError",
    "compose",
    "load_model",
    "register_family",
    "train",
]

# Each is imported on first use, so that the command line starts at once. The lighter modules come first.
_HOMES = ("base.errors", "models.family", "api", "engine.steps")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
