"""One rank's part in `train` and `eval`."""

import shlex
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from vlmkit.config.files import to_yaml
from vlmkit.config.run_folder import write_whole
from vlmkit.errors import InputError
from vlmkit.planning.job import Job
from vlmkit.training import summary
from vlmkit.training.callbacks import Checkpointer, MetricsWriter, Progress, describe_results
from vlmkit.training.console import Console
from vlmkit.training.data_module import ChatDataModule
from vlmkit.training.identity import check_same, model_identity, training_identity
from vlmkit.training.module import VisionLanguageModule
from vlmkit.training.starting_weights import starting_weights
from vlmkit.training.steps import StepFunctions
from vlmkit.training.strategy import MegatronStrategy


def train(
    job: Job,
    console: Console,
    backend_reason: str,
    functions: StepFunctions | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    config, run = job.config, job.run
    data = ChatDataModule(job, ("train", "val"), console.say)
    identity, checkpoint = training_identity(job) | data.identity(), run.latest_checkpoint()
    if checkpoint:
        check_same(checkpoint, identity)
        if (step := run.saved_steps()[-1]) >= data.total_steps:
            console.say(
                f"{summary.shown(run.path)} is finished, at step {step}. "
                "Raise train.steps or train.epochs to go on, or set another run.dir."
            )
            return {"step": step}
    fill = None if checkpoint else starting_weights(job)

    lines = summary.model_lines(job, checkpoint, backend_reason)
    share = job.trainable_parameters / job.architecture.parameters
    lines.insert(1, ("Trainable", f"{job.trainable_parameters:,} parameters ({share:.1%})"))
    lines += data.summary()
    rows = f"rows of up to {config.data.seq_length:,} tokens" if config.data.pack else "samples"
    lines.append(
        ("Run", f"{data.total_steps:,} steps of {config.train.global_batch} {rows}, in {summary.shown(run.path)}")
    )
    console.say(summary.table(lines))
    if console.is_first_rank:
        run.path.mkdir(parents=True, exist_ok=True)
        write_whole(run.config, to_yaml(config))
        data.encoder.processor.save_pretrained(run.processor)
        run.write_manifest()

    trainer = _trainer(
        job,
        identity,
        callbacks=[
            MetricsWriter(run),
            Progress(console.out, console.interactive),
            Checkpointer(run, config.checkpoint, config.train.val_every if data.validates else None),
            *callbacks,
        ],
        logger=TensorBoardLogger(run.path, name="tensorboard", version="", default_hp_metric=False),
        max_steps=data.total_steps,
        # The whole run is one Lightning epoch, and validation goes by the step.
        check_val_every_n_epoch=None,
        val_check_interval=config.train.val_every or data.total_steps,
        limit_val_batches=None if data.validates else 0,
    )
    module = VisionLanguageModule(job, data, fill, functions or StepFunctions())
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    console.say(f"Saved {summary.shown(run.checkpoint(trainer.global_step))}")
    next_command = ["vlmkit", "eval", f"recipe={summary.shown(run.config)}", "eval.generate=true"]
    console.say(f"Next: {shlex.join(next_command)}{' data.val=FILE' * (not data.validates)}")
    return {"step": trainer.global_step}


def evaluate(job: Job, console: Console, backend_reason: str, functions: StepFunctions | None = None) -> dict[str, Any]:
    checkpoint = job.run.latest_checkpoint()
    if checkpoint:
        check_same(checkpoint, model_identity(job), prefix="model.")
    elif not job.config.model.pretrained:
        raise InputError(
            f"{job.run.path} has no checkpoint to evaluate; train first, or set run.dir or model.pretrained"
        )
    data = ChatDataModule(job, ("val",), console.say)
    module = VisionLanguageModule(
        job, data, None if checkpoint else starting_weights(job), functions or StepFunctions()
    )
    lines = summary.model_lines(job, checkpoint, backend_reason)
    console.say(summary.table(lines + data.summary()))
    _trainer(job, {}, logger=False).validate(module, datamodule=data, ckpt_path=checkpoint, verbose=False)
    results = module.validation_results()
    console.say(summary.table([("Result", describe_results(results))]))
    if skipped := data.unreadable_validation_samples + results.get("skipped_samples", 0):
        results["skipped_samples"] = skipped
    return results | {"weights": str(checkpoint or job.config.model.pretrained)}


def _trainer(job: Job, identity: dict[str, Any], **options: Any) -> Trainer:
    return Trainer(
        accelerator=job.config.launcher.accelerator,
        devices=job.layout.world,
        strategy=MegatronStrategy(job, identity),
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
