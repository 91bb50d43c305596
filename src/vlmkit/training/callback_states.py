"""Callbacks' states as JSON. Lightning would pickle them, and some hold tensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_json, write_whole

# Beside a checkpoint's own files, which never change: the states after the validation that followed the save.
_LATER_FILE = "callbacks.json"


def to_json(callbacks: Iterable[Callback]) -> str:
    states = {}
    for callback in callbacks:
        try:
            if state := callback.state_dict():
                states[callback.state_key] = json.loads(json.dumps(state, default=_from_tensor))
        except (TypeError, ValueError) as error:
            kept = f"checkpoints keep {type(callback).__name__}.state_dict() as JSON"
            raise InputError(f"{kept}: {error}; return plain values or tensors") from None
    return json.dumps(states)


def write_later(checkpoint: Path, states: str) -> None:
    write_whole(checkpoint / _LATER_FILE, states)


def restored(checkpoint: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` is what the checkpoint itself holds."""
    later = checkpoint / _LATER_FILE
    return json.loads(json.dumps(read_json(later) if later.exists() else saved), object_hook=_to_tensor)


def _from_tensor(value: object) -> dict[str, str]:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"it holds a {type(value).__name__}")
    # The values are a string, as JSON has no infinity.
    return {"__tensor__": str(value.dtype).removeprefix("torch."), "values": json.dumps(value.tolist())}


def _to_tensor(entry: dict[str, Any]) -> dict[str, Any] | torch.Tensor:
    if "__tensor__" not in entry:
        return entry
    return torch.tensor(json.loads(entry["values"]), dtype=getattr(torch, entry["__tensor__"]))
