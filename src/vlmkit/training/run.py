"""One rank's part in `train`."""

import contextlib
import shlex
import signal
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.callbacks import Callback, EarlyStopping

from vlmkit.base.errors import BadSamples, InputError
from vlmkit.base.files import write_whole
from vlmkit.base.process import handling, shielded_workers, stop_request
from vlmkit.base.text import Console, shown, table
from vlmkit.config.files import to_yaml
from vlmkit.data.corpus import is_demo
from vlmkit.data.roster import write_roster
from vlmkit.engine import summary
from vlmkit.engine.compiling import choose_fusion
from vlmkit.engine.feature_cache import feature_lines
from vlmkit.engine.inputs import store_processor
from vlmkit.engine.ranks import check_same_data, check_shared, connected, newest_sound_step, was_validated
from vlmkit.engine.starting_weights import BaseWeights
from vlmkit.engine.steps import StepFunctions, build_objective
from vlmkit.job.job import Job, check_same, training_identity
from vlmkit.objectives.second_model import about_second_model, check_second_model
from vlmkit.runs.checkpoint_files import set_aside
from vlmkit.runs.run import Run
from vlmkit.scoring.names import scorer_targets
from vlmkit.scoring.panel import Panel
from vlmkit.scoring.sheet import Sheet
from vlmkit.scoring.wording import before_and_after
from vlmkit.training.added_callbacks import recipe_callbacks
from vlmkit.training.callbacks.checkpointer import Stopped
from vlmkit.training.callbacks.progress import Progress
from vlmkit.training.callbacks.writers import MetricsWriter
from vlmkit.training.data_module import ChatDataModule
from vlmkit.training.module import VisionLanguageModule
from vlmkit.training.strategy import MegatronStrategy
from vlmkit.training.trainer import fitting_trainer, validating_trainer


def train(
    job: Job,
    console: Console,
    backend_reason: str,
    functions: StepFunctions | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Return the `step` that was saved last, and as `stopped` the name of the signal if one ended the run early."""
    build_objective(job.config)  # To refuse a bad one before data and weights are read.
    Panel(job.config.eval)
    callbacks = [*recipe_callbacks(job.config), *callbacks]
    with handling((signal.SIGUSR1,), stop_request.note), contextlib.ExitStack() as handlers:
        data = ChatDataModule(job, ("train",) if _spares_validation(job) else ("train", "val"), console.say)
        if job.config.checkpoint.keeps_best and not data.validates:
            asked = (
                "keep_best=true goes by the validation loss"
                if not job.config.checkpoint.best_by
                else "best_by goes by validation"
            )
            raise InputError(f"checkpoint.{asked}; add data.val=FILE")
        if not data.validates and any(isinstance(callback, EarlyStopping) for callback in callbacks):
            raise InputError("EarlyStopping judges after each validation; add data.val=FILE or data.val_fraction=0.05")
        with connected(job):
            return _train(data, console, backend_reason, functions or StepFunctions(), callbacks, handlers)


def _spares_validation(job: Job) -> bool:
    """Nobody asked for the demo set's 360 held-out samples, and a large model on CPU would take hours over them."""
    config = job.config
    unasked = is_demo(config.data, "val") and not (config.data.val_fraction or config.checkpoint.keeps_best)
    return unasked and config.launcher.accelerator == "cpu" and job.architecture.parameters > 10**9


def _train(
    data: ChatDataModule,
    console: Console,
    backend_reason: str,
    functions: StepFunctions,
    callbacks: Sequence[Callback],
    handlers: contextlib.ExitStack,
) -> dict[str, Any]:
    job, config, run = data.job, data.job.config, data.job.run
    identity, step = training_identity(job) | data.identity(), newest_sound_step(run, console.say)
    check_same_data(data.identity())
    check_second_model(job, data.encoder)
    if job.second:
        with about_second_model(job):
            identity["objective (the second model's files)"] = BaseWeights(job.second).checksums()
    checkpoint = run.checkpoint(step) if step else None
    if checkpoint:
        check_same(checkpoint, identity, prefix=("model.", "peft.", "data.", *identity))
    base = BaseWeights(job, checkpoint)
    identity, module = identity | base.identity(), VisionLanguageModule(job, data, base.fill(), functions)
    if console.is_first_rank:
        for damaged in (later for later in run.saved_steps() if later > step):
            console.say(f"The damaged checkpoint is kept as {shown(set_aside(run.checkpoint(damaged)))}")
        run.clear_partial()
    if step >= data.total_steps:
        if data.validates and not was_validated(run, step):  # The last step is saved before it is validated.
            trainer = validating_trainer(module, console, [MetricsWriter(module), Progress(module, console)])
            trainer.validate(module, datamodule=data, ckpt_path=checkpoint, verbose=False)
        console.say(
            f"{shown(run.path)} is finished, at step {step}. "
            "Raise train.steps or train.epochs to go on, or set another run.dir."
        )
        _say_before_and_after(run, step, console)
        return {"step": step}

    lines = summary.model_lines(job, checkpoint, backend_reason)
    share = job.trainable_parameters / job.architecture.parameters
    lines.insert(1, ("Trainable", f"{job.trainable_parameters:,} parameters ({share:.1%})"))
    module.fuses, kernels = choose_fusion(data)
    lines += summary.objective_lines(job) + kernels + data.summary() + feature_lines(data, functions)
    if _spares_validation(job):
        lines.append(("Validation", "none, as it would take hours on CPU at this size; data.val=FILE asks for it"))
    console.say(table(lines + summary.outlook(job, data, step)))
    if console.is_first_rank:
        run.path.mkdir(parents=True, exist_ok=True)
        run.forget_scores(step + 1 if step else 0)
        if not step:
            write_whole(run.metrics, "")
        run.write_manifest(data.total_steps)
        write_whole(run.config, to_yaml(config))
        if data.train_corpus and not (checkpoint and run.roster.exists()):
            write_roster(run.roster, data.train_corpus)
        if not checkpoint or not run.processor.exists():  # It is whole by the first checkpoint, and then left alone.
            store_processor(job, data.encoder.processor)
    check_shared(run.path)

    trainer = fitting_trainer(MegatronStrategy(module, identity), console, step, callbacks, handlers)
    try:
        with shielded_workers():
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    except Stopped as stop:
        saved = f" Saved {shown(run.checkpoint(trainer.global_step))}" if trainer.global_step else ""
        console.say(f"Stopped by {stop.signal.name}.{saved}")
        return {"step": trainer.global_step, "stopped": stop.signal.name}
    except BadSamples as error:
        saved = f"\nSaved {shown(run.checkpoint(trainer.global_step))}" if trainer.global_step else ""
        raise InputError(f"{error}{saved}") from None
    if trainer.global_step < data.total_steps:
        console.say(f"A callback ended the run at step {trainer.global_step:,} of {data.total_steps:,}.")
    if not trainer.global_step:
        return {"step": 0}
    console.say(f"Saved {shown(run.checkpoint(trainer.global_step))}")
    judging = ["eval", shown(run.path), "eval.scorers=[exact_match]", *["data.val=FILE"] * (not data.validates)]
    is_judged = data.validates and scorer_targets(config.eval)
    console.say(f"Next: vlmkit {shlex.join(['report', shown(run.path)] if is_judged else judging)}")
    _say_before_and_after(run, trainer.global_step, console)
    return {"step": trainer.global_step}


def _say_before_and_after(run: Run, step: int, console: Console) -> None:
    paths = [run.sheet("val", each) for each in (0, step)]
    if console.is_first_rank and all(path.is_file() for path in paths):
        with contextlib.suppress(InputError):  # The report names a damaged one.
            before, after = map(Sheet.read, paths)
            if after.figures:  # A user's own objective or steps give no figure by sample.
                console.say(before_and_after(before, after))
