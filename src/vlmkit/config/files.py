"""Find, read and write the YAML files that recipes, presets and resolved configs live in."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlmkit.base.errors import InputError, suggestion
from vlmkit.config.schema import Config

PRESET_GROUPS = ("model", "parallel", "freeze", "peft", "data", "launcher")
_FOLDERS = {"recipe": "recipes", "launcher": "launchers"}


def _folder(group: str) -> Path:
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
    """Return the files of a group by name: inside the package in a wheel, and at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    root = package if (package / "recipes").is_dir() else package.parents[1]
    return {path.stem: path for path in sorted((root / _folder(group)).glob("*.yaml"))}


def find(group: str, name: str, beside: Path | None = None) -> Path:
    """Return the file that `group=name` means. `beside` is the file that names it, if one does."""
    base = beside.parent if beside else Path()
    if name.endswith((".yaml", ".yml")) or "/" in name:
        path = typed_path(group, name if name.startswith("~") else str(base / name))
        if not path.is_file():
            raise InputError(f"{group}={name}: there is no file {path.absolute()}; check the path")
        return path
    known = shipped(group)
    if name in known:
        return known[name]
    for path in (base / f"{name}.yaml", base / _folder(group) / f"{name}.yaml", _folder(group) / f"{name}.yaml"):
        if path.is_file():
            return path
    hint = f" To read a file of chats, use data.train={name}" if group == "data" and "." in name else ""
    raise InputError(f"{group}={name} is not known; {suggestion(name, known)}{hint}")


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:  # As bytes, so that the parser detects a BOM or UTF-16.
            content = OmegaConf.to_container(OmegaConf.load(stream))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values; `vlmkit recipes demo` prints an example")
    return {str(key): value for key, value in content.items()}


def as_literal(value: Any) -> Any:
    """Escape `${`, so that OmegaConf takes text as it is."""
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(as_literal(dataclasses.asdict(config)))
