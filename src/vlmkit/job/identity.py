"""What must stay the same for a checkpoint to be continued, and the difference where it has not."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.job.job import Job
from vlmkit.job.sources import SOURCE_KEYS, WEIGHT_KEYS
from vlmkit.runs.checkpoint_files import read_state

_DIFFERENCES_SHOWN = 6


def model_identity(job: Job) -> dict[str, Any]:
    model = job.config.model
    sources = {f"model.{key}": getattr(model, key) for key in SOURCE_KEYS}
    # A key that a checkpoint lacks counts as null, so those of LoRA are left out where there is none.
    adapters = _section(job, "peft") | _section(job, "freeze") if job.adapters else {}
    commits = {"commits": model.commits} if model.commits else {}
    return sources | commits | dict(_leaves(model.architecture, "model.architecture")) | adapters


def training_identity(job: Job) -> dict[str, Any]:
    """The optimizer has state only for what trained."""
    own = {"train.global_batch": job.config.train.global_batch, "objective": job.config.objective or None}
    return model_identity(job) | _section(job, "freeze") | own


def check_same_model(job: Job, checkpoint: Path) -> None:
    """Which processor reads the samples is the caller's to choose."""
    keys = (*(f"model.{key}" for key in (*WEIGHT_KEYS, "architecture")), "peft.")
    check_same(checkpoint, model_identity(job), (*keys, "freeze.") if job.adapters else keys)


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
