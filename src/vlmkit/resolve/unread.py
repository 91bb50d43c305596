"""Refuse a user's own setting that nothing reads. In a published config, such a setting is only carried along."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from vlmkit.base.errors import InputError, alternatives
from vlmkit.models.family import keys_read


def refuse_unread(config: Mapping[str, Any], changes: Mapping[str, Any], before: Mapping[str, Any], key: str) -> None:
    """`config` is `before` with `changes`, which were set under `key`. They may repeat or clear any of its settings."""
    read, held = keys_read(config), dict(_leaves(before))
    for name, value in _leaves(changes):
        if name in read or name.startswith("_") or (name in held and value in (None, held[name])):
            continue
        likely = sorted(known for known in read if _last(known) == _last(name)) or _near(name, read, cutoff=0.7)
        advice = f"did you mean {alternatives(likely)}?" if likely else "remove it"
        raise InputError(f"{key}.{name}={value} has no effect on this model; {advice}")


def refuse_misspelt(config: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    """`written` may have been pasted from a config.json, so only near misses are refused."""
    read = keys_read(config)
    for name, _ in _leaves(written):
        if name not in read and (likely := _near(name, read, cutoff=0.9)):
            raise InputError(f"model.architecture.{name} is not a setting; did you mean {likely[0]}?")


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        yield f"{prefix}{name}", value


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _near(name: str, read: set[str], cutoff: float) -> list[str]:
    """Return the nearest spelling of the first word of `name` that is not read, if there is one."""
    section, _, last = name.rpartition(".")
    if section and section not in read:
        return _near(section, read, cutoff)
    beside = [_last(known) for known in read if known.rpartition(".")[0] == section]
    return difflib.get_close_matches(last, beside, n=1, cutoff=cutoff)
