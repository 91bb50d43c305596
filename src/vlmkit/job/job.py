"""A checked config with all that follows from it, and what of it must stay the same for a run to be continued."""

import dataclasses
import json
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.schema import Config, Layout
from vlmkit.job.sources import SOURCE_KEYS, WEIGHT_KEYS, part_sources
from vlmkit.models.architecture import Architecture
from vlmkit.runs.checkpoint_files import read_state
from vlmkit.runs.run import Run
from vlmkit.weights.table import BLOCK, Adapter, Weight, pieces

_DIFFERENCES_SHOWN = 6


class Task(StrEnum):
    TRAIN = "train"
    EVAL = "eval"
    VERIFY = "verify"


@dataclass(frozen=True)
class Job:
    task: Task
    config: Config
    architecture: Architecture
    layout: Layout
    frozen: frozenset[str]  # Keys of the weight table.
    adapters: tuple[Adapter, ...] = ()
    data_folders: tuple[Path, ...] = ()  # Where its data files and media lie, once they have been indexed.
    awaits_data: bool = False  # Whether some keys are a guess, until the sizes of the samples are known.
    second: "Job | None" = None  # The frozen model that its objective keeps in memory.

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The architecture's table, then the adapters' matrices."""
        added = {weight.key: weight for adapter in self.adapters for weight in (adapter.a, adapter.b)}
        return self.architecture.weights | added

    @cached_property
    def borrowed(self) -> frozenset[str]:
        """The weights that LoRA's checkpoints leave with their sources. Fresh ones in 4 bits are drawn again."""
        sources = part_sources(self.config.model)
        own = (key for key in self.frozen if self.adapters and self.weights[key].part in sources)
        return frozenset((*own, *self.quantized))

    @cached_property
    def quantized(self) -> dict[str, Weight]:
        """The frozen linears that are held in 4 bits, which are those whose rows are whole blocks."""
        table = self.architecture.weights if self.config.peft.method == "qlora" else {}
        linears = (each for key, each in table.items() if key in self.frozen and pieces(each))
        return {each.key: each for each in linears if each.shape[-1] % BLOCK == 0}

    @property
    def run(self) -> Run:
        return Run(Path(str(self.config.run.dir)))

    @property
    def trainable_parameters(self) -> int:
        return sum(weight.size for key, weight in self.weights.items() if key not in self.frozen)


def model_identity(job: Job) -> dict[str, Any]:
    model = job.config.model
    sources = {f"model.{key}": getattr(model, key) for key in SOURCE_KEYS}
    # A key that a checkpoint lacks counts as null, so those of LoRA are left out where there is none.
    adapters = _section(job, "peft") | _section(job, "freeze") if job.adapters else {}
    commits = {"commits": model.commits} if model.commits else {}
    drawn = {"train.seed": job.config.train.seed} if _draws_again(job) else {}
    return sources | commits | drawn | dict(_leaves(model.architecture, "model.architecture")) | adapters


def training_identity(job: Job) -> dict[str, Any]:
    """The optimizer has state only for what trained."""
    own = {"train.global_batch": job.config.train.global_batch, "objective": job.config.objective or None}
    return model_identity(job) | _section(job, "freeze") | own


def check_same_model(job: Job, checkpoint: Path) -> None:
    """Which processor reads the samples is the caller's to choose."""
    keys = (*(f"model.{key}" for key in (*WEIGHT_KEYS, "architecture")), "peft.", *["train.seed"] * _draws_again(job))
    check_same(checkpoint, model_identity(job), (*keys, "freeze.") if job.adapters else keys)


def _draws_again(job: Job) -> bool:
    return any(weight.part not in part_sources(job.config.model) for weight in job.quantized.values())


def _section(job: Job, name: str) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(getattr(job.config, name)).items()}


def _leaves(value: Any, key: str) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        return [(key, value)]
    return [
        leaf for name, item in value.items() if not str(name).startswith("_") for leaf in _leaves(item, f"{key}.{name}")
    ]


def _check_commits(run: Path, then: dict[str, str], now: dict[str, str]) -> None:
    """An earlier vlmkit recorded none, and LoRA's base may have moved to a folder."""
    for name in then:
        if name in now and now[name] != then[name]:
            raise InputError(
                f"{run} started from commit {then[name]} of {name}, and this command asks for {now[name]}. "
                f"Set model.revision={then[name]} to go on with it, or choose another run.dir for a new run"
            )


def check_same(checkpoint: Path, identity: dict[str, Any], prefix: str | tuple[str, ...] = "") -> None:
    """Compare the keys that start with `prefix`. LoRA's base may move, as its checksums say what it is."""
    saved, now = read_state(checkpoint)["identity"], json.loads(json.dumps(identity))
    _check_commits(checkpoint.parents[1], saved.pop("commits", {}), now.pop("commits", {}))
    saved |= {key: now[key] for key in saved.get("base", ()) if now.get(key)}
    keys = [key for key in saved | now if key.startswith(prefix) and saved.get(key) != now.get(key)]
    if keys:
        lines = [f"  {key}: was {json.dumps(saved.get(key))}, now {json.dumps(now.get(key))}" for key in keys]
        more = [f"  ... and {len(keys) - _DIFFERENCES_SHOWN} more"] if keys[_DIFFERENCES_SHOWN:] else []
        run = checkpoint.parents[1]
        advice = f"Choose another run.dir for a new run, or repeat this one with recipe={run / 'config.yaml'}"
        raise InputError(
            "\n".join([f"{run} holds a run with other settings:", *lines[:_DIFFERENCES_SHOWN], *more, advice])
        )
