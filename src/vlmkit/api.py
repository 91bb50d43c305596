"""The public Python API. docs/python.md describes it, and `vlmkit` exports it."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from vlmkit.base.errors import InputError
from vlmkit.base.hardware import allocation
from vlmkit.base.process import left_as_found
from vlmkit.config.files import as_literal
from vlmkit.inference.loading import load_job
from vlmkit.job.job import Job, Task
from vlmkit.launch.rank import Hooks
from vlmkit.launch.start import is_queued, on_allocation, prepare, sample_sizes, start
from vlmkit.models.family import is_only_registered_here
from vlmkit.resolve.loading import loading_job
from vlmkit.resolve.settle import settle
from vlmkit.training.added_callbacks import check_callback

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from vlmkit.inference.model import Model


class ComposedConfig:
    """A checked config, whose keys read as attributes. It cannot be changed, as many keys follow from others."""

    def __init__(self, words: Sequence[str]) -> None:
        config = settle(command := on_allocation(words), measure=sample_sizes).config
        values = OmegaConf.create(as_literal(dataclasses.asdict(config)))
        OmegaConf.set_readonly(values, True)
        vars(self).update(values.items(), _command=command)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a config is read-only; pass KEY=VALUE to vlmkit.compose")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return f"vlmkit.compose({', '.join(map(repr, self._command.words))})"


@left_as_found()
def compose(*overrides: str) -> ComposedConfig:
    """Compose and check a config from the words that `vlmkit train` takes."""
    return ComposedConfig(_checked_words(overrides))


@left_as_found()
def train(
    config: ComposedConfig,
    *,
    callbacks: "Sequence[Callback]" = (),
    data_step: Callable[..., Any] | None = None,
    forward_step: Callable[..., Any] | None = None,
    model_transform: Callable[..., None] | None = None,
) -> dict[str, Any]:
    """Do what `vlmkit train` does. Return the `step` that was saved last, and `stopped` if a signal ended the run."""
    if not isinstance(config, ComposedConfig):
        raise InputError('train takes a config, such as vlmkit.compose("recipe=demo")')
    given = {"data_step": data_step, "forward_step": forward_step, "model_transform": model_transform}
    hooks = Hooks(list(callbacks), {name: function for name, function in given.items() if function is not None})
    _check_hooks(hooks)
    job = prepare(config._command, Task.TRAIN)
    if job.config.run.dir != config.run.dir:
        raise InputError(f"the config was composed in another folder than {Path.cwd()}; compose it again here")
    _check_reach(job, hooks)
    return start(job, sys.__stdout__ or sys.stdout, hooks)


@left_as_found()
def load_model(
    source: str | os.PathLike[str], *overrides: str, step: int | str | None = None, dtype: str | None = None
) -> "Model":
    """Load a run folder, a Hugging Face folder or a hub id in this process, as `vlmkit generate` does."""
    warnings.simplefilter("ignore")  # Megatron's, about its own defaults.
    return load_job(*loading_job(os.fspath(source), step, dtype, _checked_words(overrides)), in_script=True)


def _checked_words(words: Sequence[Any]) -> Sequence[str]:
    for word in words:
        if not isinstance(word, str):
            raise InputError(f'{word!r} is not KEY=VALUE; pass each as an argument of its own, such as "recipe=demo"')
    return words


def _check_hooks(hooks: Hooks) -> None:
    for name, function in hooks.functions.items():
        if not callable(function):
            raise InputError(f"{name} is {function!r}; give a function")
    for callback in hooks.callbacks:
        check_callback("callbacks", callback)


def _check_reach(job: Job, hooks: Hooks) -> None:
    """Ranks that vlmkit starts get the config and nothing else of this process."""
    local = ["callbacks", *hooks.functions] if hooks.callbacks else list(hooks.functions)
    if is_only_registered_here(type(job.architecture)):
        local.append("the registered family")
    if local and (is_queued(job) or (job.layout.world > 1 and not allocation())):
        raise InputError(
            f"{' and '.join(local)} would not reach ranks in other processes. Start this script once for each rank, "
            f"with `torchrun --nproc-per-node {job.config.launcher.devices} SCRIPT` or under srun, "
            "or train on one with launcher=local parallel=single launcher.devices=1. "
            "What the config names under callbacks and objective reaches every rank"
        )
