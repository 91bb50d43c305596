"""A short real run of a few full-width layers, with data workers, a save and a resume."""

import gc
import io
import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.text import Console, counted, shown
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import CheckpointConfig, PlanConfig
from vlmkit.engine.ranks import from_all
from vlmkit.job.job import Job, Task
from vlmkit.job.trainable import targets_within, within
from vlmkit.models.family import read_architecture, shallow
from vlmkit.parallel.groups import is_first_copy
from vlmkit.planning.layout import check_degrees
from vlmkit.planning.memory import checkpoint_bytes
from vlmkit.resolve.fit import shortfall
from vlmkit.resolve.settle import job_of
from vlmkit.training.run import train
from vlmkit.verification.measure import LOSS_TOLERANCE

_STEPS = 2  # The second is taken twice: straight after the first, and from its checkpoint.


@dataclass(frozen=True)
class Rerun:
    loss: float  # The last step's.
    loss_difference: float  # Relative, between its two runs.
    first_mismatch: str | None
    title: str = "resumed vs straight, real width"


def real_width_job(small: Job, precision: str | None, workers: int | None) -> tuple[Job | None, tuple[str, str]]:
    """Return the job if it is to run, and a line for the summary. `small` is the one on the built-in chats."""
    config = small.config
    asked = config.verify.real_width
    if not (config.launcher.accelerator == "cuda" and config.scale == "full" if asked is None else asked):
        return None, ("Left out", "a run at the real width, which verify.real_width=true adds")
    try:
        job = _at_real_width(small, {"train.precision": precision, "data.workers": workers or 1})
    except InputError as error:
        if asked:
            raise InputError(f"verify.real_width=true cannot run: {error}") from None
        return None, ("Left out", f"a run at the real width: {error}")
    size = f"{job.architecture.decoder.layers} layers at the real width ({job.architecture.parameters:,} parameters)"
    saves = f"{_STEPS} checkpoints of {checkpoint_bytes(job) / 2**30:,.2f} GiB"
    return job, ("Then", f"{size}, with {counted(workers or 1, 'data worker')}, {saves} and a resume")


def _at_real_width(small: Job, keys: dict[str, Any]) -> Job:
    config = with_keys(small.config, {"parallel.pp_layers": None})
    if not config.verify.architecture:
        raise InputError("the recipe's model is already shrunk; verify the recipe that it came from")
    settings = shallow(config.verify.architecture, config.parallel)
    architecture = read_architecture(settings)
    check_degrees(config.parallel, architecture, f"{config.name} with few layers")
    config = replace(
        with_keys(config, keys | {"train.steps": _STEPS, "model.pretrained": None, "data.val": None}),
        freeze=within(config.freeze, architecture.weights),
        peft=targets_within(config.peft, architecture.weights),
        checkpoint=CheckpointConfig(every=1, keep=_STEPS, async_save=config.checkpoint.async_save),
        plan=PlanConfig(),
        loggers={},
        callbacks={},
        profile=False,
    )
    job = job_of(replace(config, model=replace(config.model, architecture=settings)), Task.TRAIN)
    if not job.trainable_parameters:
        raise InputError("the freeze keys leave nothing to train in so few layers; add freeze=none")
    if lack := next(filter(None, from_all(shortfall(job))), None):
        raise InputError(f"even with few layers, {lack.splitlines()[0]} Use more ranks, or train less of it")
    return job


class _Witness(Callback):
    """Notes the last step's loss, and the optimizer's state that the step starts from."""

    def on_train_batch_start(self, trainer: Any, module: Any, *_: object) -> None:
        if trainer.global_step == _STEPS - 1:
            tensors = module.optimizer.state_tensors(of=lambda parameter: is_first_copy(parameter, module.grid))
            self.state = {each.key: _digest(each.local) for each in tensors}

    def on_train_batch_end(self, trainer: Any, module: Any, *_: object) -> None:
        self.loss = math.nan if module.metrics.get("skipped_update") else module.metrics["loss"]


def _digest(values: torch.Tensor) -> int:
    """A sum of the bits, which is the same in any order."""
    return int(values.detach().view(torch.int32).sum())


def rerun_last_step(job: Job, console: Console, backend_reason: str) -> Rerun:
    """All ranks call this. The checkpoints go to the disk of `run.dir`, which the real run will depend on."""
    folder = from_all(_new_folder(job.run.path) if console.is_first_rank else None)[0]
    if isinstance(folder, InputError):
        raise folder
    job = job_of(with_keys(job.config, {"run.dir": str(folder)}), job.task)
    console.say(f"Training at the real width in {shown(job.run.path)}, which is removed afterwards.")
    try:
        loss, state = _last_step(job, console, backend_reason)
        gc.collect()  # The second run needs the first one's room.
        if console.is_first_rank:
            shutil.rmtree(job.run.checkpoint(_STEPS))
        from_all(None)  # So that no rank looks for checkpoints before that one is gone.
        resumed_loss, resumed_state = _last_step(job, console, backend_reason)
        by_rank = from_all([key for key in state if resumed_state[key] != state[key]])
    finally:
        if console.is_first_rank:
            shutil.rmtree(job.run.path, ignore_errors=True)
    mismatches, difference = [key for keys in by_rank for key in keys], abs(resumed_loss - loss) / (abs(loss) or 1)
    if not difference <= LOSS_TOLERANCE:
        mismatches.append("the loss" if math.isfinite(difference) else "a loss or gradient that is not finite")
    return Rerun(loss, difference, next(iter(mismatches), None))


def _last_step(job: Job, console: Console, backend_reason: str) -> tuple[float, dict[str, int]]:
    """Train to the end. The witness stays here, as Lightning ties a callback to its model."""
    witness, quiet = _Witness(), replace(console, out=io.StringIO(), interactive=False)
    if signal := train(job, quiet, backend_reason, callbacks=[witness]).get("stopped"):
        raise RunError(f"stopped by {signal}, before the run at the real width had ended")
    return witness.loss, witness.state


def _new_folder(run: Path) -> Path | InputError:
    """The error is returned, so that all ranks can end with it."""
    parent = next(folder for folder in run.parents if folder.is_dir())
    try:
        return Path(tempfile.mkdtemp(prefix="vlmkit-verify-", dir=parent))
    except OSError as error:
        return InputError(f"cannot save in {parent}: {error.strerror}; set run.dir, or verify.real_width=false")
