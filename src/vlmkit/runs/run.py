"""A run's folder, which every command opens, reads and writes through this. docs/runs.md describes the format."""

import contextlib
import json
import os
import re
import shutil
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from vlmkit.base.errors import InputError, alternatives
from vlmkit.base.files import read_json, read_versioned, write_whole
from vlmkit.config.compose import read_config
from vlmkit.config.files import typed_path
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import Config
from vlmkit.runs.checkpoint_files import partial_folder
from vlmkit.scoring.names import best_figure

RUN_FORMAT = GROUPS_FORMAT = 1
SHEET_KINDS = ("val", "eval")
PACKAGES = ("vlmkit", "torch", "megatron-core", "megatron-energon", "lightning", "transformers")


class Run:
    def __init__(self, path: Path) -> None:
        """For a folder whose format has been checked. A user's path goes through `open`."""
        self.path = path
        self.config = path / "config.yaml"
        self.manifest = path / "manifest.json"
        self.metrics = path / "metrics.jsonl"
        self.expert_load = path / "expert_load.json"
        self.samples = path / "samples.json"
        self.groups = path / "groups.json"
        self.references = path / "reference"
        self.roster = path / "roster.npz"
        self.logs = path / "logs"
        self.pace = self.logs / "pace.json"
        self.processor = path / "processor"

    @classmethod
    def open(cls, path: Path | str, key: str = "RUN_DIR", *, even_if_damaged: bool = False) -> Self:
        """The run need not have started. `key` is what named the path."""
        run = cls(typed_path(key, str(path)))
        if run.manifest.exists() and (not even_if_damaged or _is_readable(run.manifest)):
            read_versioned(run.manifest, RUN_FORMAT)
        return run

    @classmethod
    def find(cls, path: Path | str) -> Self | None:
        """Open the folder if a run has started in it. The path may also be a model's folder, or a hub id."""
        folder = cls(typed_path("RUN_DIR", str(path)))
        return cls.open(path) if folder.manifest.is_file() and folder.config.is_file() else None

    @property
    def can_resume(self) -> bool:
        return bool(self.saved_steps()) and self.config.is_file()

    @cached_property
    def recorded(self) -> Config:
        """The config that it trained with, whose `run.dir` is where the run is now."""
        config = read_config(self.config)
        has_moved = os.path.realpath(config.run.dir or "") != os.path.realpath(self.path)
        return with_keys(config, {"run.dir": str(self.path)}) if has_moved else config

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.path.glob("checkpoints/step_*"))
        return sorted(int(name[1]) for name in names if name)

    def latest_checkpoint(self) -> Path | None:
        steps = self.saved_steps()
        return self.checkpoint(steps[-1]) if steps else None

    def sheet(self, kind: str, step: int) -> Path:
        """`kind` is "val" for the run's own validation, or "eval"."""
        return self.path / "scores" / f"{kind}_step_{step}.json"

    def scored_steps(self, kind: str) -> list[int]:
        names = (re.fullmatch(rf"{kind}_step_(\d+)\.json", path.name) for path in self.path.glob("scores/*"))
        return sorted(int(name[1]) for name in names if name)

    def forget_scores(self, first_step: int) -> None:
        """Steps from this one on are about to be taken again."""
        for kind in SHEET_KINDS:
            for step in (step for step in self.scored_steps(kind) if step >= first_step):
                self.sheet(kind, step).unlink()

    def step(self, wanted: int | str | None = None, config: Config | None = None) -> int:
        """`wanted` is a number, "latest" or None, or "best" by the figure of `config` or else the run's own."""
        if not (steps := self.saved_steps()):
            raise InputError(f"{self.path} is a run with no checkpoint yet; train it first")
        if wanted in (None, "latest"):
            return steps[-1]
        if wanted == "best":
            config = config or (self.recorded if self.config.is_file() else Config())
            if not (best := self.best_saved(config)):
                figure = f"a validation {best_figure(config)[0]}"
                raise InputError(f"no checkpoint of {self.path} has {figure}; use step {alternatives(steps)}")
            return best[1]
        if str(wanted) not in map(str, steps):
            raise InputError(f"{self.path} has no checkpoint of step {wanted}; use {alternatives([*steps, 'best'])}")
        return int(str(wanted))

    def best_saved(self, config: Config) -> tuple[float, int] | None:
        """Return the best figure that a checkpoint has, signed so that less is better, and its step."""
        saved, (name, sign) = set(self.saved_steps()), best_figure(config)
        figures = ((line.get(f"val_{name}"), line["step"]) for line in self.read_metrics() if line["step"] in saved)
        return min(((sign * value, step) for value, step in figures if value is not None), default=None)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the whole lines. A crash can leave the last one cut."""
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(metrics := json.loads(line), dict) and type(metrics.get("step")) is int:
                    lines.append(metrics)
        return lines

    def seconds_to_stop(self) -> float:
        """A step and a save, as last measured, or 0."""
        with contextlib.suppress(InputError, KeyError, TypeError):
            pace = read_json(self.pace)
            return float(pace["step_seconds"] + pace["save_seconds"])
        return 0

    def write_manifest(self, steps: int) -> None:
        versions = {name: metadata.version(name) for name in PACKAGES}
        content = {"format": RUN_FORMAT, "steps": steps, "packages": versions}
        write_whole(self.manifest, json.dumps(content, indent=2) + "\n")

    def clear_partial(self) -> None:
        """Delete what a crash left. No save may be under way."""
        for stale in self.path.glob("checkpoints/.step_*.partial"):
            shutil.rmtree(stale)

    def prune(self, config: Config) -> None:
        """Delete the checkpoints that are no longer wanted. No save may be under way."""
        self.clear_partial()
        best = self.best_saved(config) if config.checkpoint.keeps_best else None
        for step in self.saved_steps()[: -config.checkpoint.keep]:
            if not best or step != best[1]:
                shutil.rmtree(self.checkpoint(step).rename(partial_folder(self.checkpoint(step))))


def _is_readable(path: Path) -> bool:
    try:
        return bool(read_json(path))
    except InputError:
        return False
