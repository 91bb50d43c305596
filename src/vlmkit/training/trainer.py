"""Lightning's Trainer, with the callbacks and loggers of a run."""

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from vlmkit.base.text import Console
from vlmkit.config.targets import named_class, starting
from vlmkit.job.job import Job, Task
from vlmkit.runs.run import Run
from vlmkit.training.callbacks.checkpointer import Checkpointer
from vlmkit.training.callbacks.guards import NonFiniteGuard, StallGuard
from vlmkit.training.callbacks.progress import Progress, ValidationProgress
from vlmkit.training.callbacks.writers import MetricsWriter, Profile, ScoreWriter, StepWriter
from vlmkit.training.module import Answering, Schedule, VisionLanguageModule
from vlmkit.training.strategy import MegatronStrategy

_MAY_HOLD_PASSWORDS = ("launcher", "loggers", "callbacks")


def fitting_trainer(
    strategy: MegatronStrategy, console: Console, step: int, added: Sequence[Callback], handlers: contextlib.ExitStack
) -> Trainer:
    """`step` is the one that the run resumes from. Signals are handled until `handlers` is closed."""
    module, job, data = strategy.module, strategy.job, strategy.module.data
    progress = Progress(module, console)
    callbacks = [Schedule(module), MetricsWriter(module), progress, NonFiniteGuard(strategy, progress.say), *added]
    if job.config.profile:
        callbacks.insert(1, Profile(module, progress.say))
    return _trainer(
        strategy,
        console,
        [*callbacks, StepWriter(module), Checkpointer(strategy, handlers)],  # Last, to see who asked to stop.
        logger=[RunTensorBoard(job.run, step), *(recipe_loggers(job) if console.is_first_rank else [])],
        log_every_n_steps=1,
        num_sanity_val_steps=-1 if job.config.train.val_at_start and data.validates and not step else 0,
        max_steps=data.total_steps,
        # The whole run is one Lightning epoch, and validation goes by the step.
        check_val_every_n_epoch=None,
        val_check_interval=job.config.train.val_every or data.total_steps,
        limit_val_batches=None if data.validates else 0,
    )


def validating_trainer(module: VisionLanguageModule, console: Console, callbacks: Sequence[Callback] = ()) -> Trainer:
    return _trainer(MegatronStrategy(module, {}), console, callbacks, logger=False, num_sanity_val_steps=0)


def _trainer(strategy: MegatronStrategy, console: Console, callbacks: Sequence[Callback], **options: Any) -> Trainer:
    job = strategy.job
    scores = [ScoreWriter(strategy.module)] if job.task == Task.TRAIN else []
    validating = [Answering(strategy.module), ValidationProgress(strategy.module, console)]
    return Trainer(
        accelerator=job.config.launcher.accelerator,
        devices=1,  # Of this process.
        strategy=strategy,
        callbacks=[StallGuard(job.config.train.stall_seconds), *validating, *scores, *callbacks],
        default_root_dir=job.run.path,
        use_distributed_sampler=False,
        inference_mode=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        **options,
    )


class RunTensorBoard(TensorBoardLogger):
    def __init__(self, run: Run, resumed_step: int) -> None:
        first_step = resumed_step + 1 if resumed_step else 0
        super().__init__(run.path, "tensorboard", version="", default_hp_metric=False, purge_step=first_step)

    @property
    def log_dir(self) -> str:
        return self.root_dir  # Lightning's would expand a $NAME in the run's path, and write elsewhere.


def recipe_loggers(job: Job) -> list[Logger]:
    """Only training calls this, and only on its first rank."""
    entries = job.config.loggers.items()
    return [_logger(f"loggers.{name}", entry, job) for name, entry in entries if entry is not None]


def _logger(key: str, entry: dict[str, Any], job: Job) -> Logger:
    kind, arguments = named_class(key, entry, Logger, "lightning.pytorch.loggers.CSVLogger")  # type: ignore[type-abstract]
    folder = inspect.signature(kind).parameters.get("save_dir")
    if folder and folder.default is folder.empty:
        arguments.setdefault("save_dir", str(job.run.path))
    with starting(key, f"set {key}=null"):
        logger = kind(**arguments)
        getattr(logger, "experiment", None)  # This is when a logger signs in.
        config = dataclasses.asdict(job.config)
        logger.log_hyperparams({name: value for name, value in config.items() if name not in _MAY_HOLD_PASSWORDS})
    return logger
