"""Dotted keys: check them against the schema, with messages that say what to type instead, and set them."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from vlmkit.base.errors import InputError, alternatives, suggestion
from vlmkit.config.schema import Config

Tree = dict[str, Any]  # Nested keys and plain values, as a YAML file holds them.

AUTO_BATCH = ("train.global_batch", "auto")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}


def _fields(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


FIELDS = dict(_fields(Config))
SECTIONS: dict[str, Any] = {each.name: each.type for each in dataclasses.fields(Config) if each.name not in FIELDS}


def names_columns(key: str) -> bool:
    return key in FIELDS and "columns" in FIELDS[key].metadata


def _options(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    declared = str | None if "columns" in field.metadata else field.type
    return typing.get_args(declared) if type(None) in typing.get_args(declared) else (declared,)


def _kind(field: dataclasses.Field[Any]) -> Any:
    return typing.get_origin(_options(field)[0]) or _options(field)[0]


def kind_of(key: str) -> Any:
    """Return a key's type without its parameters, or None for a key inside a free-form mapping."""
    if key in FIELDS:
        return _kind(FIELDS[key])
    if any(key.startswith(f"{name}.") and kind_of(name) is dict for name in FIELDS):
        return None
    section = key.split(".")[0]
    if section == "hydra":
        raise InputError(f"vlmkit takes no {key}; use run.dir for the folder, launcher= to launch, or --config-dir")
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
    return type(None) in _options(FIELDS[key])


def _has_kind(value: Any, kind: type) -> bool:
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind)


def check_value(key: str, value: Any) -> None:
    if kind_of(key) is not None and (key, value) != AUTO_BATCH:
        check_field(key, FIELDS[key], value)


def check_field(key: str, field: dataclasses.Field[Any], value: Any) -> None:
    if value is None and type(None) in _options(field):
        return
    shown, kind, limits = f"{key}={'null' if value is None else value}", _kind(field), field.metadata
    if "columns" in limits:
        if not all(isinstance(name, str) for name in (value if isinstance(value, list) else [value])):
            raise InputError(f"{shown} must be a column's name, or a list of them; put quotes around a number")
    elif "switch" in limits:
        if value != "auto" and not isinstance(value, bool):
            raise InputError(f"{shown} must be auto, true or false")
    elif kind is list:
        (item,) = typing.get_args(_options(field)[0])
        if not isinstance(value, list) or not all(_has_kind(entry, item) for entry in value):
            raise InputError(f"{shown} must be a list in brackets, each entry {_KINDS[item]}")
    elif not _has_kind(value, kind):
        raise InputError(f"{shown} must be {_KINDS[kind]}")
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


def nested(key: str, value: Any) -> Tree:
    name, dot, rest = key.partition(".")
    return {name: nested(rest, value) if dot else value}


def value_at(tree: Any, key: str) -> Any:
    """Return None for a key that is not there."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def displaced_length(keys: Mapping[str, Any]) -> dict[str, None]:
    """A run's length is steps or epochs, so setting one unsets the other."""
    steps, epochs = keys.get("train.steps"), keys.get("train.epochs")
    if steps and epochs:
        raise InputError("train.steps and train.epochs are both set; keep one")
    return {"train.epochs": None} if steps else {"train.steps": None} if epochs else {}


def tree_with(tree: Tree, keys: Mapping[str, Any]) -> Tree:
    """A key of the schema takes its value whole, and a key within a free-form mapping is merged in."""
    for key, value in {**displaced_length(keys), **keys}.items():
        if key in FIELDS:
            tree = merged(tree, nested(key, None))
        tree = merged(tree, nested(key, value))
    return tree


def as_config(tree: Tree) -> Config:
    sections = {name: section(**tree[name]) for name, section in SECTIONS.items()}
    return Config(**sections, **{name: value for name, value in tree.items() if name in FIELDS})


def with_keys(config: Config, keys: Mapping[str, Any]) -> Config:
    """Return a copy of the config with dotted keys set."""
    return as_config(tree_with(dataclasses.asdict(config), keys))
