"""The files of a run. docs/runs.md describes the format."""

import contextlib
import json
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_json, write_whole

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


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by vlmkit; choose another folder")
    if content["format"] > newest:
        raise InputError(f"{path} has format {content['format']}, from a newer vlmkit; upgrade to open it")
    return content
