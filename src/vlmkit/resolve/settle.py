"""From a command to a checked job. Every config error surfaces here, before a process starts.

`job_for` lists the steps in their order. Each takes a config and returns one with its own keys settled.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from vlmkit.base.errors import NO_QUANTIZER, InputError
from vlmkit.base.hardware import allocation
from vlmkit.config.compose import Command, compose
from vlmkit.config.keys import with_keys
from vlmkit.config.objectives import method_of, objective_keys
from vlmkit.config.schema import CONFIG_FORMAT, Config
from vlmkit.data.paths import is_hub_dataset
from vlmkit.job.job import Job, Task
from vlmkit.job.second_model import keeps_second_model, second_config
from vlmkit.job.sources import SOURCE_KEYS, checked_source
from vlmkit.job.trainable import what_trains
from vlmkit.models.architecture import Architecture
from vlmkit.planning.devices import named_gpu
from vlmkit.planning.layout import check_batch, check_degrees, micro_batch_multiple, settle_layout
from vlmkit.planning.search import layout_keys
from vlmkit.planning.work import assumed_rows
from vlmkit.resolve import defaults, fit
from vlmkit.resolve.architecture import architecture_of, at_small_width, is_on_hub, with_architecture
from vlmkit.resolve.data import checked_data, data_paths
from vlmkit.resolve.defaults import SampleSizes
from vlmkit.resolve.evaluation import checked_evaluation
from vlmkit.resolve.idle_keys import idle_keys
from vlmkit.resolve.machine import is_elsewhere, on_cluster, on_machine, rank_count
from vlmkit.resolve.objective import with_objective
from vlmkit.runs.run import Run

_BY_DATA = {"data.seq_length", "train.global_batch", "train.epochs", "data.val_fraction"}

Measure = Callable[[Job], SampleSizes | None]  # Reads a job's training data.


def resolve(
    command: Command, task: Task = Task.TRAIN, download: bool = True, measure: Measure = lambda job: None
) -> Job:
    """A shipped recipe knows its model's shape, so one that cannot run here is refused with no download."""
    notes: list[str] = []
    settled = functools.partial(job_for, command, task, say=notes.append)
    job, sizes = settled(), None
    _check_quantizer(job)
    # Reading the data takes a download and a while, so a job that no data would let fit is refused first.
    needs_sizes = job.awaits_data or _may_be_overestimated(job)
    if needs_sizes and not fit.shortfall(job_for(command.typing({"plan.row_tokens": 1}), task)):
        sizes = measure(settled(download=True))
        job = settled(download=True, sizes=sizes)
    fit.check_fit(job, command.words, functools.partial(_suggested_job, task, sizes))
    if download and (is_on_hub(job.config.model) or job.config.second_model):
        job = settled(download=True, sizes=sizes)
    if not ((tasks := allocation()) and tasks.rank):
        for note in [*idle_keys(job, command.typed), *notes[-1:]]:
            print(note, file=sys.stderr)
    return job


def settle(
    asked: Sequence[str] | Command, task: Task = Task.TRAIN, *, for_plan: bool = False, measure: Measure | None = None
) -> Job:
    """Compose and check, without asking whether this machine can hold the job."""
    command = asked if isinstance(asked, Command) else compose(asked)
    settled = functools.partial(job_for, command, task, for_plan=for_plan)
    job = settled()
    return settled(sizes=measure(job)) if measure and job.awaits_data else job


def _suggested_job(task: Task, sizes: SampleSizes | None, words: Sequence[str]) -> Job:
    command = compose(words)
    return job_for(command, task, sizes=sizes and sizes.with_images_of(command.config.data.max_image_tokens))


def _check_quantizer(job: Job) -> None:
    """A container, or another interpreter, may have what this one lacks."""
    launcher = job.config.launcher
    if job.quantized and not (launcher.container or launcher.python or launcher.setup or find_spec("bitsandbytes")):
        raise InputError(NO_QUANTIZER)


def _may_be_overestimated(job: Job) -> bool:
    """Without packing, rows are as long as the samples, and the planner has taken them to be full."""
    config = job.config
    is_assumed = not (config.data.pack or config.plan.row_tokens or config.plan.sample_tokens)
    return job.task == Task.TRAIN and is_assumed and fit.shortfall(job) is not None


def job_for(
    command: Command,
    task: Task = Task.TRAIN,
    *,
    download: bool = False,
    for_plan: bool = False,
    sizes: SampleSizes | None = None,
    say: Callable[[str], None] = lambda note: None,
) -> Job:
    """A job `for_plan` is by default for the recipe's own cluster. `say` hears what `parallel=auto` took."""
    _check_command(command)
    if task == Task.VERIFY and fit.leaves_layout_open(command.config):  # It tries the layout that `train` takes.
        trained = job_for(command, download=download, sizes=sizes).config
        say(f"parallel=auto would train with {fit.shown_layout(trained)}")
        command = command.typing(layout_keys(trained) | fit.CHOSEN)
    typed, shrink = command.typed, command.config.scale == "tiny" and not command.is_shrunk

    config = defaults.choose_name(command.config)
    run = _run_of(command, config.name, shrink)
    config = with_keys(config, {"run.dir": str(run.path)})
    config = with_architecture(config, typed, run, download)
    architecture = architecture_of(config)
    # Without a recipe, all commands on a model share a folder, and what was chosen for LoRA does not suit full tuning.
    continues = run.can_resume and run.recorded.peft.method == config.peft.method
    if continues and task != Task.VERIFY and not shrink:
        config = defaults.recall_choices(config, run.recorded, with_media=task == Task.EVAL and not config.has_recipe)
    config = defaults.choose_for_model(config, architecture)
    check_degrees(config.parallel, architecture, config.name, fp8=config.train.precision == "fp8")

    sources = [f"model.{key}" for key in SOURCE_KEYS]
    if not config.has_recipe:  # There the sources are what names the model, and a rehearsal shrinks that.
        typed = {key: value for key, value in typed.items() if key not in sources}
    if shrink:
        typed = {key: value for key, value in typed.items() if key not in config.choose}
        config = with_keys(config, defaults.tiny_keys(config, architecture, typed))
    if task == Task.VERIFY:
        real = None if command.is_shrunk else config.model.architecture
        config = with_keys(config, dict.fromkeys(sources) | {"verify.architecture": real})
    if task == Task.VERIFY or shrink:
        config = at_small_width(config, architecture, typed)
        architecture = architecture_of(config)
        check_degrees(config.parallel, architecture, f"{config.name} at small width")
    config = with_objective(config, run, download, is_small=task == Task.VERIFY or config.scale == "tiny")

    def placed(config: Config) -> Job:
        elsewhere = for_plan and is_elsewhere(config)
        guesses = bool(_BY_DATA.intersection(config.choose)) and task == Task.TRAIN and sizes is None
        config = on_cluster(config, architecture) if elsewhere else on_machine(config, architecture)
        config = defaults.choose_for_data(config, sizes, _round_rows(config, architecture))
        config = defaults.finish_choosing(config)
        if config.parallel.auto:
            config, note = fit.with_best_layout(job_of(config, task), typed, elsewhere)
            say(note)
        if task == Task.VERIFY or (shrink and "train.global_batch" not in typed):
            config = _with_small_batch(config, architecture, task)
        return _checked_job(config, architecture, task, guesses)

    assumed_rows(config, architecture)
    if config.parallel.auto and continues:  # The run's own layout stays, wherever that can still run.
        kept = with_keys(config, layout_keys(run.recorded) | fit.fixed_keys(config, typed) | fit.CHOSEN)
        with contextlib.suppress(InputError):
            check_degrees(kept.parallel, architecture, kept.name, fp8=kept.train.precision == "fp8")
            if not fit.shortfall(job := placed(kept)):
                say(f"parallel=auto keeps the run's layout: {fit.shown_layout(job.config)}")
                return job
    return placed(config)


def job_of(config: Config, task: Task) -> Job:
    architecture = architecture_of(config)
    layout = settle_layout(config.parallel, architecture, rank_count(config))
    return _with_second(Job(task, config, architecture, layout, *what_trains(config, architecture)))


def second_job(job: Job) -> Job:
    """That of the objective's teacher or reference."""
    config, keys = second_config(job), objective_keys(job.config)
    architecture, parallel = architecture_of(config), config.parallel
    if architecture != job.architecture:
        parallel = replace(parallel, pp_layers=None)
        if not architecture.decoder.experts:
            parallel = replace(parallel, ep=1, etp=None)
        assert keys
        check_degrees(parallel, architecture, f"the {keys.source_key}", fp8=config.train.precision == "fp8")
    return job_of(replace(config, parallel=parallel), Task.EVAL)


def _with_second(job: Job) -> Job:
    if (
        job.quantized
        and keeps_second_model(job)
        and (keys := objective_keys(job.config))
        and keys.source_key == "reference"
        and not keys.source
    ):
        raise InputError(
            "under peft=qlora, objective.beta takes the model with its adapters off as the reference, so nothing else "
            "may train; drop peft.modules_to_save, or name an objective.reference"
        )
    return replace(job, second=second_job(job)) if keeps_second_model(job) else job


def _check_command(command: Command) -> None:
    config, model = command.config, command.config.model
    if not (command.recipe or model.pretrained or model.language_from or model.vision_from or model.architecture):
        raise InputError(
            "no recipe or model was given; add model.pretrained=HUB_ID or FOLDER, recipe=NAME "
            "(`vlmkit recipes` lists them) or recipe=FILE.yaml"
        )
    if config.plan.gpu:
        named_gpu(config.plan.gpu)
    if command.is_shrunk and config.scale == "full":
        raise InputError(f"{command.recipe} holds a model that is already shrunk; use recipe={config.name}")


def _run_of(command: Command, name: str, shrink: bool) -> Run:
    folder, recipe = command.config.run.dir or f"runs/{name}", command.recipe
    if "run.dir" not in command.typed:
        if recipe and recipe.name == "config.yaml" and (own := Run.find(recipe.parent)):  # It may have been moved.
            folder = str(own.recorded.run.dir)
        if shrink:
            folder += "-tiny"
    return Run.open(Path(folder, command.point), "run.dir")


def _with_small_batch(config: Config, architecture: Architecture, task: Task) -> Config:
    batch = math.lcm(config.train.global_batch, _round_rows(config, architecture))
    if task == Task.VERIFY:  # Several micro-batches on each rank, so that accumulation and the schedule are tried.
        layout = settle_layout(config.parallel, architecture, rank_count(config))
        batch = math.lcm(4, layout.dp * config.train.micro_batch * max(2, layout.stages))
    return with_keys(config, {"train.global_batch": batch})


def _checked_job(config: Config, architecture: Architecture, task: Task, awaits_data: bool) -> Job:
    layout = settle_layout(config.parallel, architecture, rank_count(config))
    if task == Task.TRAIN:
        check_batch(config.train, layout)
    run = Run(Path(str(config.run.dir)))
    recorded = run.recorded.data if any(map(is_hub_dataset, data_paths(config.data))) and run.can_resume else None
    config = replace(config, data=checked_data(config.data, task, recorded), resolved_format=CONFIG_FORMAT)
    if processor := config.model.processor:
        config = with_keys(config, {"model.processor": checked_source("model.processor", processor)})
    _check_together(config, architecture)
    config = checked_evaluation(config, task)
    job = Job(task, config, architecture, layout, *what_trains(config, architecture), awaits_data=awaits_data)
    if task != Task.EVAL and not job.trainable_parameters:
        raise InputError("the freeze keys leave nothing to train; use, for example, freeze=projector_only")
    return _with_second(job)


def _round_rows(config: Config, architecture: Architecture) -> int:
    """A step's rows are a multiple of this. Before the layout is chosen, each rank may need rows of its own."""
    if config.parallel.auto:
        return rank_count(config) * config.train.micro_batch
    layout = settle_layout(config.parallel, architecture, rank_count(config))
    return layout.dp * config.train.micro_batch * micro_batch_multiple(layout)


def _check_together(config: Config, architecture: Architecture) -> None:
    model, optim, experts = config.model, config.optim, architecture.decoder.experts
    entries = {f"{key}.{name}": each for key in ("loggers", "callbacks") for name, each in vars(config)[key].items()}
    for key, entry in (entries | {"objective": None if method_of(config) else config.objective or None}).items():
        if entry is not None and not (isinstance(entry, dict) and isinstance(entry.get("_target_"), str)):
            built_in = ", or pick objective=dpo, distill or grpo" * (key == "objective")
            raise InputError(
                f"{key} names no class; give it a _target_, with the class's arguments beside that{built_in}"
            )
    if not (config.train.steps or config.train.epochs):
        raise InputError("train.steps and train.epochs are both null; set one")
    if config.train.seed >= 2**32:
        raise InputError(f"train.seed={config.train.seed} must be below 2**32")
    if (optim.min_lr or 0) > optim.lr:
        raise InputError(f"optim.min_lr={optim.min_lr} is above optim.lr={optim.lr}; lower it")
    if max(optim.beta1, optim.beta2) >= 1:
        raise InputError(f"optim.beta1={optim.beta1} and optim.beta2={optim.beta2} must be below 1")
    if not optim.eps:
        raise InputError("optim.eps=0 divides by zero wherever a gradient is zero; use, for example, 1e-8")
    if optim.warmup > 1 and optim.warmup % 1:
        raise InputError(f"optim.warmup={optim.warmup} must be a share below 1, or a whole number of steps")
    if config.peft.method == "qlora" and (model.backend == "te" or config.train.precision == "fp8"):
        raise InputError("peft=qlora has linears of its own; use model.backend=torch, and bf16")
    if config.train.precision == "fp8" and model.backend == "torch":
        raise InputError("train.precision=fp8 needs model.backend=te")
    if model.capacity_factor and not experts:
        raise InputError(f"model.capacity_factor limits experts, and {config.name} has none; unset it")
    if model.capacity_factor and experts and model.capacity_factor > experts.count / experts.top_k:
        most = experts.count / experts.top_k
        raise InputError(
            f"model.capacity_factor={model.capacity_factor} is room for more tokens than exist; use {most:g} or less"
        )
    if model.pad_to_capacity and not model.capacity_factor:
        raise InputError("model.pad_to_capacity=true needs a capacity; set model.capacity_factor, such as 1.25")
