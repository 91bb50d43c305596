"""The one way to open a run, for every command."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from vlmkit.base.errors import InputError, alternatives
from vlmkit.base.files import read_json
from vlmkit.config.compose import read_config
from vlmkit.config.files import typed_path
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import Config
from vlmkit.runs.checkpoint_files import best_saved
from vlmkit.runs.folder import RUN_FORMAT, RunFolder, read_versioned


@dataclass(frozen=True)
class Run(RunFolder):
    """A run folder in a format that this vlmkit reads."""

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
        folder = RunFolder(typed_path("RUN_DIR", str(path)))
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

    def step(self, wanted: int | str | None = None) -> int:
        """`wanted` is a number, "best" for the lowest validation loss, or "latest" or None."""
        if not (steps := self.saved_steps()):
            raise InputError(f"{self.path} is a run with no checkpoint yet; train it first")
        if wanted in (None, "latest"):
            return steps[-1]
        if wanted == "best":
            if not (best := best_saved(self)):
                raise InputError(f"no checkpoint of {self.path} has a validation loss; use step {alternatives(steps)}")
            return best[1]
        if str(wanted) not in map(str, steps):
            raise InputError(f"{self.path} has no checkpoint of step {wanted}; use {alternatives([*steps, 'best'])}")
        return int(str(wanted))


def _is_readable(path: Path) -> bool:
    try:
        return bool(read_json(path))
    except InputError:
        return False
