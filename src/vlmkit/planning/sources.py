"""What the keys of weights and of the processor name: a Hugging Face folder, a hub id or a run folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from vlmkit.config.compose import compose
from vlmkit.config.files import typed_path
from vlmkit.config.overrides import Overrides
from vlmkit.config.run_folder import RunFolder, read_json
from vlmkit.config.sections.model import ModelConfig
from vlmkit.errors import InputError
from vlmkit.weights.table import Part

PARTS: tuple[Part, ...] = get_args(Part)
PROCESSOR_FILES = ("*.json", "*.jinja", "*.txt", "*.model")


@dataclass(frozen=True)
class Source:
    key: str  # The config key that names it.
    name: str  # An absolute path or a hub id.

    def __str__(self) -> str:
        return f"{self.key}={self.name}"


def part_sources(model: ModelConfig) -> dict[Part, Source]:
    """Return where each part's weights come from. Parts that start fresh are left out."""
    sources = {}
    for part in PARTS:
        if name := getattr(model, f"{part}_from"):
            sources[part] = Source(f"model.{part}_from", name)
        elif model.pretrained:
            sources[part] = Source("model.pretrained", model.pretrained)
    return sources


def checked_source(key: str, source: str) -> str:
    """Return a folder's absolute path, or a hub id as it is."""
    path = typed_path(key, source)
    if path.is_dir():
        return str(path)
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(f"{key}={source} is not a folder or a hub id; give the folder that holds config.json")
    return source


def as_run(source: str) -> RunFolder | None:
    run = RunFolder(Path(source))
    return run if run.manifest.is_file() and run.config.is_file() else None


def local_folder(key: str, source: str, files: Sequence[str]) -> Path:
    """Return the folder, after downloading these files if it is on the hub."""
    if Path(source).is_absolute():
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"{key}={source} is not a folder here, and the hub does not serve it ({type(error).__name__}). "
            f"Check the name and `hf auth login`, give a folder, or start fresh with {key}=null"
        ) from None


def pretrained_config(source: str) -> tuple[dict[str, Any], str]:
    """Return the architecture's settings, and the file that they come from."""
    if run := as_run(source):
        run.check_format()
        if not run.saved_steps():
            raise InputError(f"model.pretrained={source} is a run with no checkpoint yet; train it first")
        return compose(Overrides(str(run.config))).model.architecture or {}, str(run.config)
    path = local_folder("model.pretrained", source, ["config.json"]) / "config.json"
    if not path.is_file():
        raise InputError(f"model.pretrained={source} has no config.json; give a Hugging Face folder or a run folder")
    return read_json(path), str(path)
