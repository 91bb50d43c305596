"""Train vision-language models on Megatron-Core. docs/python.md describes these names; all others are private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlmkit.api import compose, load_model, train
    from vlmkit.base.errors import InputError, RunError
    from vlmkit.engine.steps import Loss, Objective
    from vlmkit.models.family import Architecture, register_family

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

# Each is imported on first use, so that the command line starts at once.
_HOMES = {
    "api": ("compose", "load_model", "train"),
    "base.errors": ("InputError", "RunError"),
    "engine.objective": ("Loss", "Objective"),
    "models.family": ("Architecture", "register_family"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
