"""The words of a command line, as a recipe, presets and typed keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from vlmkit.base.errors import InputError
from vlmkit.config.files import PRESET_GROUPS
from vlmkit.config.keys import check_value, is_optional, kind_of


@dataclass
class Overrides:
    recipe: str | None = None
    presets: dict[str, str] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)


def parse_overrides(words: Sequence[str]) -> Overrides:
    overrides = Overrides()
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"{word} is not KEY=VALUE; write, for example, recipe=demo train.steps=10")
        if key == "recipe":
            overrides.recipe = _unquoted(text)
        elif key in PRESET_GROUPS:
            overrides.presets[key] = _unquoted(text)
        else:
            overrides.keys[key] = _value(key, text)
            check_value(key, overrides.keys[key])
    return overrides


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _value(key: str, text: str) -> Any:
    kind = kind_of(key)
    if not text:
        raise InputError(f"{key}= has no value; give one, or null to unset it")
    if kind is None and key.startswith("launcher."):  # A variable's or an sbatch option's value is text too.
        return _unquoted(text)
    if kind is str:  # Paths hold spaces, commas and brackets, which Hydra's grammar would refuse or split.
        return None if text == "null" and is_optional(key) else _unquoted(text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        raise InputError(f"{key}={text} cannot be read; write a list as [a,b] and quote odd text") from None
    if parsed.is_sweep_override():
        raise InputError(f"{key}={text} has several values; give one, write a list as [{text}], or add --multirun")
    return parsed.value()
