"""Lightning's Trainer, with the callbacks and loggers of a run."""

import json
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from vlmkit.base.console import Console
from vlmkit.base.files import write_whole
from vlmkit.job.job import Job, Task
from vlmkit.training.callbacks.guards import NonFiniteGuard, StallGuard
from vlmkit.training.callbacks.observers import observers
from vlmkit.training.callbacks.progress import MetricsWriter, Progress, RunTensorBoard
from vlmkit.training.data_module import ChatDataModule
from vlmkit.training.loggers import Hyperparameters, recipe_loggers
from vlmkit.training.strategy import MegatronStrategy


class SampleWriter(Callback):
    """Keeps the latest answers to a few validation samples, for the report."""

    def __init__(self, job: Job) -> None:
        self._run = job.run

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        samples = module.examiner.examples()
        if trainer.is_global_zero:
            step = trainer.global_step or self._run.saved_steps()[-1]  # A finished run's is validated without a loop.
            write_whole(self._run.samples, json.dumps({"step": step, "samples": samples}))


def fitting_trainer(
    job: Job, identity: dict[str, Any], data: ChatDataModule, console: Console, step: int, callbacks: Sequence[Callback]
) -> Trainer:
    """`step` is the one that the run resumes from."""
    config, run = job.config, job.run
    progress, loggers = Progress(console), recipe_loggers(job) if console.is_first_rank else []
    return _trainer(
        job,
        identity,
        [
            Hyperparameters(job, loggers),
            *observers(job, progress.say),
            MetricsWriter(run),
            progress,
            NonFiniteGuard(job, progress.say),
            *callbacks,
        ],
        logger=[RunTensorBoard(run, step), *loggers],
        max_steps=data.total_steps,
        # The whole run is one Lightning epoch, and validation goes by the step.
        check_val_every_n_epoch=None,
        val_check_interval=config.train.val_every or data.total_steps,
        limit_val_batches=None if data.validates else 0,
    )


def validating_trainer(job: Job) -> Trainer:
    return _trainer(job, {}, [], logger=False)


def _trainer(job: Job, identity: dict[str, Any], callbacks: list[Callback], **options: Any) -> Trainer:
    samples = [SampleWriter(job)] if job.task == Task.TRAIN and job.config.eval.samples else []
    return Trainer(
        accelerator=job.config.launcher.accelerator,
        devices=1,  # Of this process.
        strategy=MegatronStrategy(job, identity),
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
