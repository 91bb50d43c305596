"""Check keys and values against the schema, with messages that say what to type instead."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from vlmkit.base.errors import InputError, alternatives, suggestion
from vlmkit.config.schema import Config

AUTO_BATCH = ("train.global_batch", "auto")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}


def _fields(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


FIELDS = dict(_fields(Config))
SECTIONS = {key.split(".")[0] for key in FIELDS if "." in key}


def _options(key: str) -> tuple[Any, ...]:
    declared = FIELDS[key].type
    return typing.get_args(declared) if type(None) in typing.get_args(declared) else (declared,)


def kind_of(key: str) -> Any:
    """Return a key's type without its parameters, or None for a key inside a free-form mapping."""
    if key in FIELDS:
        return typing.get_origin(_options(key)[0]) or _options(key)[0]
    if any(key.startswith(f"{name}.") and kind_of(name) is dict for name in FIELDS):
        return None
    section = key.split(".")[0]
    if section == key and key in SECTIONS:
        raise InputError(f"{key} is a group of keys; set one, such as {next(k for k in FIELDS if k.startswith(key))}")
    likely = [name for name in FIELDS if name.endswith("." + key.split(".")[-1])]
    likely = likely or difflib.get_close_matches(key, FIELDS, n=1, cutoff=0.8)
    nearby = [name for name in FIELDS if name.startswith(f"{section}.")]
    hint = (
        f"did you mean {alternatives(likely)}?" if likely else suggestion(key, nearby or [*SECTIONS, "recipe", "scale"])
    )
    raise InputError(f"there is no key {key}; {hint}")


def is_optional(key: str) -> bool:
    return type(None) in _options(key)


def _has_kind(value: Any, kind: type) -> bool:
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind)


def check_value(key: str, value: Any) -> None:
    kind = kind_of(key)
    if kind is None or (value is None and is_optional(key)) or (key, value) == AUTO_BATCH:
        return
    shown = f"{key}={'null' if value is None else value}"
    if kind is list:
        (item,) = typing.get_args(_options(key)[0])
        if not isinstance(value, list) or not all(_has_kind(entry, item) for entry in value):
            raise InputError(f"{shown} must be a list in brackets, each entry {_KINDS[item]}")
    elif not _has_kind(value, kind):
        raise InputError(f"{shown} must be {_KINDS[kind]}")
    limits = FIELDS[key].metadata
    if "choices" in limits and value not in limits["choices"]:
        raise InputError(f"{shown} is not known; use {alternatives(limits['choices'])}")
    if "minimum" in limits and value < limits["minimum"]:
        raise InputError(f"{shown} must be at least {limits['minimum']}")


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each schema key in a nested mapping with its value."""
    for name, value in tree.items():
        if not prefix and name in SECTIONS and isinstance(value, Mapping):
            yield from flatten(value, f"{name}.")
        else:
            yield f"{prefix}{name}", value


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for name, value in changes.items():
        both_mappings = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = merged(base[name], value) if both_mappings else value
    return result
