"""Lightning's Trainer, with the callbacks and loggers of a run."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from vlmkit.planning.job import Job
from vlmkit.training.callbacks import MetricsWriter, Progress, RunTensorBoard
from vlmkit.training.console import Console
from vlmkit.training.data_module import ChatDataModule
from vlmkit.training.guards import NonFiniteGuard, StallGuard
from vlmkit.training.strategy import MegatronStrategy


def fitting_trainer(
    job: Job, identity: dict[str, Any], data: ChatDataModule, console: Console, step: int, callbacks: Sequence[Callback]
) -> Trainer:
    """`step` is the one that the run resumes from."""
    config, run = job.config, job.run
    progress = Progress(console)
    return _trainer(
        job,
        identity,
        [MetricsWriter(run), progress, NonFiniteGuard(job, progress.say), *callbacks],
        logger=RunTensorBoard(run, step),
        max_steps=data.total_steps,
        # The whole run is one Lightning epoch, and validation goes by the step.
        check_val_every_n_epoch=None,
        val_check_interval=config.train.val_every or data.total_steps,
        limit_val_batches=None if data.validates else 0,
    )


def validating_trainer(job: Job) -> Trainer:
    return _trainer(job, {}, [], logger=False)


def _trainer(job: Job, identity: dict[str, Any], callbacks: list[Callback], **options: Any) -> Trainer:
    return Trainer(
        accelerator=job.config.launcher.accelerator,
        devices=1,  # Of this process.
        strategy=MegatronStrategy(job, identity),
        callbacks=[StallGuard(job.config.train.stall_seconds), *callbacks],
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
