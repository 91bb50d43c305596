"""The YAML files that recipes, presets and resolved configs live in."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from vlmkit.base.errors import InputError
from vlmkit.config.schema import Config

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1]  # In a wheel, or in a checkout.
_FOLDERS = {"recipe": "recipes", "launcher": "launchers"}


def folder_of(group: str) -> Path:
    return Path(_FOLDERS.get(group, f"conf/{group}"))


def typed_path(key: str, text: str) -> Path:
    """Return the absolute path that a user typed, which is then safe to ask about."""
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - pathlib's raises for an unknown user.
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"{key}={text}: {error.strerror}; check the path") from None
    return path


def shipped(group: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / folder_of(group)).glob("*.yaml"))}


def read_text(path: Path) -> str:
    """Decoded as YAML prescribes: UTF-8, or UTF-16 after its byte order mark."""
    content = path.read_bytes()
    return str(yaml.reader.Reader(content).prefix(len(content))).strip("\ufeff\0")


def as_literal(value: Any) -> Any:
    """Escape `${`, so that OmegaConf takes text as it is."""
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(as_literal(dataclasses.asdict(config)))
