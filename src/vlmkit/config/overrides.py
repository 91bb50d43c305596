"""The words of a command line, as a recipe, presets and typed keys, or as the runs of a sweep."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf

from vlmkit.base.errors import InputError
from vlmkit.config.files import as_literal, typed_path
from vlmkit.config.keys import FIELDS, SECTIONS, check_value, is_optional, kind_of, names_columns
from vlmkit.config.search import PRESET_GROUPS, SearchPath

CONFIG_DIR, POINT = "--config-dir", "--point"  # Options that travel among the words.
_SOURCES = ("objective.teacher", "objective.reference")


@dataclass
class Overrides:
    recipe: str | None = None
    folders: list[Path] = field(default_factory=list)  # More for the search path.
    presets: dict[str, str] = field(default_factory=dict)
    groups: list[Override] = field(default_factory=list)  # Of the user's own config groups.
    keys: dict[str, Any] = field(default_factory=dict)  # As OmegaConf reads them: plain text has its `${` escaped.
    removed: dict[str, Any] = field(default_factory=dict)  # By `~KEY`, with the value if `~KEY=VALUE` gave one.
    variables: dict[str, Any] = field(default_factory=dict)  # By `+NAME=VALUE`, for interpolations to read.
    point: str = ""  # In a sweep, the run's folder within `run.dir`.


def parse_overrides(words: Sequence[str]) -> Overrides:
    overrides, others = Overrides(), []
    for word in words:
        key, text = split_word(word)
        if key == CONFIG_DIR:
            overrides.folders.append(typed_path(key, text))
            if not overrides.folders[-1].is_dir():
                raise InputError(f"{key} {text} is not a folder; check the path")
        elif key == POINT:
            overrides.point = text
        elif key == "recipe" and not word.startswith("~"):
            overrides.recipe = _unquoted(text)
        else:
            others.append(word)
    names = {key.partition(".")[0] for key in (*FIELDS, *(split_word(word)[0] for word in others))}
    for word in others:
        _add(overrides, word, names)
    return overrides


def split_word(word: str) -> tuple[str, str]:
    """Return the key, without `+`, `++` or `~`, and the text of its value."""
    key, equals, text = word.lstrip("+~").partition("=")
    if not (equals or word.startswith("~")):
        raise InputError(f"{word} is not KEY=VALUE; write, for example, recipe=demo train.steps=10")
    return key, text


def drops_preset(key: str) -> bool:
    """Whether `~KEY` takes a file out of the defaults list. `~objective` empties that key, however it was set."""
    return key in PRESET_GROUPS and key not in FIELDS


def _add(overrides: Overrides, word: str, names: Collection[str]) -> None:
    key, text = split_word(word)
    if drops_preset(key) and word.startswith("~"):
        overrides.presets.pop(key, None)
        overrides.removed[key] = _unquoted(text) or None
    elif key in PRESET_GROUPS and not (key in FIELDS and (word.startswith("~") or text.startswith("{"))):
        overrides.presets[key] = _unquoted(text)
    elif key not in PRESET_GROUPS and _is_group(overrides, key.partition("@")[0], text):
        overrides.groups.append(_parsed(word, key, text))
    elif word.startswith("~"):
        kind_of(key)
        overrides.removed[key] = _value(key, text) if text else None
        overrides.keys = {name: value for name, value in overrides.keys.items() if not f"{name}.".startswith(f"{key}.")}
    elif word.startswith("+") and key.isidentifier() and key not in FIELDS and key not in SECTIONS:
        overrides.variables[key] = _parsed(f"key={text}", key, text).value()
    else:
        value = _value(key, text)
        is_text = kind_of(key) in (str, None) or not isinstance(value, str)
        # Shell lines have a `${...}` of their own.
        overrides.keys[key] = _escaped(value, () if key == "launcher.setup" else names) if is_text else value
        if "${" not in str(value):  # An interpolation is checked once it has a value.
            check_value(key, value)


def _is_group(overrides: Overrides, key: str, text: str) -> bool:
    if "." in key or text.startswith("{") or (key in FIELDS and kind_of(key) is not dict):
        return False
    return bool(key) and SearchPath(overrides.recipe, overrides.folders).group_exists(key)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _value(key: str, text: str) -> Any:
    kind = kind_of(key)
    if not text:
        raise InputError(f"{key}= has no value; give one, or null to unset it")
    if key in _SOURCES and text != "null":  # Paths.
        return _unquoted(text)
    if kind is None and key.startswith("launcher."):  # A variable's or an sbatch option's value is text too.
        return _unquoted(text)
    if names_columns(key) and text.startswith("["):  # Hydra's grammar refuses accents, and makes 7 of 007.
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            raise InputError(f"{key}={text} cannot be read; write a list as [a,b] and quote odd text") from None
    if kind is str:  # Paths hold spaces, commas and brackets, which Hydra's grammar would refuse or split.
        return None if text == "null" and is_optional(key) else _unquoted(text)
    return _parsed(f"key={text}", key, text).value()


def _parsed(word: str, key: str, text: str) -> Override:
    try:
        parsed = OverridesParser.create().parse_override(word)
    except HydraException:
        raise InputError(f"{key}={text} cannot be read; write a list as [a,b] and quote odd text") from None
    if parsed.is_sweep_override():
        raise InputError(f"{key}={text} has several values; give one, write a list as [{text}], or add --multirun")
    return parsed


def _escaped(value: Any, names: Collection[str]) -> Any:
    """Text is taken as typed, unless each `${...}` in it names a key or a resolver, and no file has that name."""
    if isinstance(value, dict):
        return {key: _escaped(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, names) for item in value]
    if not isinstance(value, str) or not names or os.path.lexists(os.path.expanduser(value)):  # noqa: PTH111
        return as_literal(value)
    named = re.findall(r"\$\{\s*([\w.]+)(:?)", value)
    known = [OmegaConf.has_resolver(name) if colon else name.partition(".")[0] in ("", *names) for name, colon in named]
    return value if known and all(known) else as_literal(value)


def _as_sweep(word: str) -> Override | None:
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:  # A path, say, which is then the same in every run.
        return None
    return override if override.is_sweep_override() else None


def sweep_points(words: Sequence[str]) -> list[list[str]]:
    """Return each run's words, the last of which names its folder."""
    parsed = [(word, _as_sweep(word)) for word in words]
    shared, sweeps = [word for word, sweep in parsed if not sweep], [sweep for _, sweep in parsed if sweep]
    if not sweeps:
        raise InputError("--multirun has nothing to sweep; give a key several values, as in optim.lr=1e-5,2e-5")
    places = parse_overrides([word for word in shared if word.startswith(("recipe=", CONFIG_DIR))])
    for sweep in sweeps:  # Where glob() finds a group's options.
        sweep.config_loader = cast(Any, SearchPath(places.recipe, places.folders))
    try:
        (points,) = BasicSweeper.split_arguments(sweeps, max_batch_size=None)
    except HydraException as error:
        raise InputError(f"--multirun: {error}; list the values, or use range(START,STOP,STEP)") from None
    if not points:
        raise InputError("--multirun has a range() or glob() with no values; widen it")
    names = ["+".join(re.sub(r"[^\w.=-]+", "_", word.lstrip("+"), flags=re.A)[-80:] for word in own) for own in points]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"--multirun would put two runs in the folder {twice}; give values that differ")
    return [[*shared, *own, f"{POINT}={name}"] for name, own in zip(names, points, strict=True)]
