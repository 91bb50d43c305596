"""Lightning's Trainer, with the callbacks and loggers of a run."""

import contextlib
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from vlmkit.base.console import Console
from vlmkit.job.job import Task
from vlmkit.training.callbacks.checkpointer import Checkpointer
from vlmkit.training.callbacks.expert_load import ExpertLoadWriter
from vlmkit.training.callbacks.metrics import MetricsWriter
from vlmkit.training.callbacks.non_finite import NonFiniteGuard
from vlmkit.training.callbacks.profile import Profile
from vlmkit.training.callbacks.progress import Progress
from vlmkit.training.callbacks.samples import SampleWriter
from vlmkit.training.callbacks.schedule import Schedule
from vlmkit.training.callbacks.stall import StallGuard
from vlmkit.training.loggers import RunTensorBoard, recipe_loggers
from vlmkit.training.module import VisionLanguageModule
from vlmkit.training.strategy import MegatronStrategy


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
        [*callbacks, ExpertLoadWriter(module), Checkpointer(strategy, handlers)],  # Last, to see who asked to stop.
        logger=[RunTensorBoard(job.run, step), *(recipe_loggers(job) if console.is_first_rank else [])],
        log_every_n_steps=1,
        max_steps=data.total_steps,
        # The whole run is one Lightning epoch, and validation goes by the step.
        check_val_every_n_epoch=None,
        val_check_interval=job.config.train.val_every or data.total_steps,
        limit_val_batches=None if data.validates else 0,
    )


def validating_trainer(module: VisionLanguageModule, callbacks: Sequence[Callback] = ()) -> Trainer:
    return _trainer(MegatronStrategy(module, {}), callbacks, logger=False)


def _trainer(strategy: MegatronStrategy, callbacks: Sequence[Callback], **options: Any) -> Trainer:
    job = strategy.job
    samples = [SampleWriter(strategy.module)] if job.task == Task.TRAIN and job.config.eval.samples else []
    return Trainer(
        accelerator=job.config.launcher.accelerator,
        devices=1,  # Of this process.
        strategy=strategy,
        callbacks=[StallGuard(job.config.train.stall_seconds), *samples, *callbacks],
        default_root_dir=job.run.path,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        inference_mode=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        **options,
    )
