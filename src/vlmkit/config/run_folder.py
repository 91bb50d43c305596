"""The files of a run. docs/runs.md describes the format."""

import contextlib
import errno
import json
import os
import re
import uuid
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from vlmkit.errors import InputError

RUN_FORMAT = 1
_PACKAGES = ("vlmkit", "torch", "megatron-core", "megatron-energon", "lightning", "transformers")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def expert_load(self) -> Path:
        return self.path / "expert_load.json"

    @property
    def samples(self) -> Path:
        return self.path / "samples.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def processor(self) -> Path:
        return self.path / "processor"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.path.glob("checkpoints/step_*"))
        return sorted(int(name[1]) for name in names if name)

    def latest_checkpoint(self) -> Path | None:
        steps = self.saved_steps()
        return self.checkpoint(steps[-1]) if steps else None

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the whole lines. A crash can leave the last one cut."""
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(metrics := json.loads(line), dict) and type(metrics.get("step")) is int:
                    lines.append(metrics)
        return lines

    def write_manifest(self, steps: int) -> None:
        versions = {name: metadata.version(name) for name in _PACKAGES}
        content = {"format": RUN_FORMAT, "steps": steps, "packages": versions}
        write_whole(self.manifest, json.dumps(content, indent=2) + "\n")

    def check_format(self) -> None:
        if self.manifest.exists():
            read_versioned(self.manifest, RUN_FORMAT)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}; restore it from its source") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; restore it from its source")
    return content


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by vlmkit; choose another folder")
    if content["format"] > newest:
        raise InputError(f"{path} has format {content['format']}, from a newer vlmkit; upgrade to open it")
    return content


def write_whole(path: Path, text: str) -> None:
    """Write a file so that a reader, or a crash, sees the old content or the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_text(text, encoding="utf-8")
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
