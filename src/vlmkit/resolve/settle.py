"""From a command line's words to a checked job. Every config error surfaces here, before a process starts."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from vlmkit.base.allocation import allocation
from vlmkit.base.errors import InputError
from vlmkit.config.compose import compose, with_keys
from vlmkit.config.files import typed_path
from vlmkit.config.overrides import Overrides, parse_overrides
from vlmkit.config.schema import CONFIG_FORMAT, Config
from vlmkit.job.adapters import targets_within, what_trains
from vlmkit.job.freeze import within
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import SOURCE_KEYS, checked_source
from vlmkit.models.family import Architecture, read_architecture
from vlmkit.planning.layout import check_batch, check_degrees, micro_batch_multiple, settle_layout
from vlmkit.planning.work import assumed_rows
from vlmkit.resolve.architecture import is_on_hub, settle_architecture, small_architecture, start_fresh
from vlmkit.resolve.auto import choose_layout, earlier_choice
from vlmkit.resolve.data import settle_data
from vlmkit.resolve.defaults import (
    SampleSizes,
    choose_for_data,
    choose_for_model,
    choose_name,
    finish_choosing,
    recall_choices,
)
from vlmkit.resolve.fit import check_fit, shortfall
from vlmkit.resolve.idle_keys import idle_keys
from vlmkit.resolve.machine import is_elsewhere, rank_count, settle_cluster, settle_machine
from vlmkit.resolve.tiny import tiny_keys

_BY_DATA = {"data.seq_length", "train.global_batch", "train.epochs"}

Measure = Callable[[Job], SampleSizes | None]  # Reads a job's training data.


def resolve(
    words: Sequence[str], task: Task = Task.TRAIN, download: bool = True, measure: Measure = lambda job: None
) -> Job:
    """A shipped recipe knows its model's shape, so one that cannot run here is refused with no download."""
    notes: list[str] = []
    settled = functools.partial(settle, task=task, say=notes.append)
    job, sizes = settled(words), None
    # Reading the data takes a download and a while, so a job that no data would let fit is refused first.
    if (job.awaits_data or _may_be_overestimated(job)) and not shortfall(settle([*words, "plan.row_tokens=1"], task)):
        job = settled(words, download=True)
        job = settled(words, download=True, sizes=(sizes := measure(job)))
    check_fit(job, words, functools.partial(settle, task=task, sizes=sizes))
    if download and is_on_hub(job.config.model):
        job = settled(words, download=True, sizes=sizes)
    if not ((tasks := allocation()) and tasks.rank):
        for note in [*idle_keys(job, parse_overrides(words).keys), *notes[-1:]]:
            print(note, file=sys.stderr)
    return job


def settle_with_data(words: Sequence[str], measure: Measure) -> Job:
    """As `settle`, with the choices that `vlmkit train` would make."""
    job = settle(words)
    return settle(words, sizes=measure(job)) if job.awaits_data else job


def _may_be_overestimated(job: Job) -> bool:
    """Without packing, rows are as long as the samples, and the planner has taken them to be full."""
    config = job.config
    is_assumed = not (config.data.pack or config.plan.row_tokens or config.plan.sample_tokens)
    return job.task == Task.TRAIN and is_assumed and shortfall(job) is not None


def settle(
    words: Sequence[str],
    task: Task = Task.TRAIN,
    download: bool = False,
    *,
    for_plan: bool = False,
    composed: Config | None = None,
    sizes: SampleSizes | None = None,
    say: Callable[[str], None] = lambda note: None,
) -> Job:
    """Compose and check, without asking whether this machine can hold the job.

    A job `for_plan` is by default for the recipe's own cluster. `say` hears what `parallel=auto` took.
    A caller that has `composed` these words saves Hydra a tenth of a second.
    """
    overrides = parse_overrides(words)
    again = functools.partial(settle, download=download, for_plan=for_plan, sizes=sizes)
    config, typed = copy.deepcopy(composed) or compose(overrides), overrides.keys
    choose_name(config)
    config.run.dir = config.run.dir or f"runs/{config.name}"
    already_tiny = config.resolved_format and compose(Overrides(overrides.recipe)).scale == "tiny"
    if already_tiny and config.scale == "full":
        raise InputError(f"{overrides.recipe} holds a model that is already shrunk; use recipe={config.name}")
    shrink = config.scale == "tiny" and not already_tiny

    architecture = settle_architecture(config, typed, download)
    if task != Task.VERIFY and not shrink:
        recall_choices(config)
    choose_for_model(config, architecture)
    if not config.has_recipe:  # There the sources are what names the model, and a rehearsal shrinks that.
        typed = {key: value for key, value in typed.items() if key.removeprefix("model.") not in SOURCE_KEYS}
    check_degrees(config.parallel, architecture, config.name, fp8=config.train.precision == "fp8")
    if shrink:
        typed = {key: value for key, value in typed.items() if key not in config.choose}
        config = with_keys(config, tiny_keys(config, architecture, typed))
        config.choose = [key for key in config.choose if key.startswith("sized_for.")]
    if task == Task.VERIFY:
        start_fresh(config.model)
    if task == Task.VERIFY or shrink:
        what_trains(config, architecture)  # Patterns must match the real model.
        config.model.architecture = small_architecture(config, typed)
        architecture = read_architecture(config.model.architecture)
        config.freeze = within(config.freeze, architecture.weights)
        config.peft = targets_within(config.peft, architecture.weights)
        check_degrees(config.parallel, architecture, f"{config.name} at small width")

    assumed_rows(config, architecture)
    if config.parallel.auto and (job := earlier_choice(config, typed, words, task, again, say)):
        return job
    elsewhere = for_plan and is_elsewhere(config)
    (settle_cluster if elsewhere else settle_machine)(config, architecture)
    guesses = bool(_BY_DATA.intersection(config.choose)) and task == Task.TRAIN and sizes is None
    choose_for_data(config, sizes, _round_rows(config, architecture))
    finish_choosing(config)
    if config.parallel.auto:
        say(choose_layout(job_of(config, task), typed, elsewhere))
    layout = settle_layout(config.parallel, architecture, rank_count(config))
    if task == Task.VERIFY:  # Several micro-batches on each rank, so that accumulation and the schedule are tried.
        config.train.global_batch = math.lcm(4, layout.dp * config.train.micro_batch * max(2, layout.stages))
    elif shrink and "train.global_batch" not in typed:
        config.train.global_batch = math.lcm(config.train.global_batch, _round_rows(config, architecture))
    if task == Task.TRAIN:
        check_batch(config.train, layout)
    settle_data(config.data, task)
    _settle_paths(config)
    _check_together(config, architecture)
    job = Job(task, config, architecture, layout, *what_trains(config, architecture), awaits_data=guesses)
    if task != Task.EVAL and not job.trainable_parameters:
        raise InputError("the freeze keys leave nothing to train; use, for example, freeze=projector_only")
    config.resolved_format = CONFIG_FORMAT
    return job


def reopen(resolved: Path, task: Task) -> Job:
    """Return the job whose resolved config a launcher wrote."""
    return job_of(compose(Overrides(str(resolved))), task)


def job_of(config: Config, task: Task) -> Job:
    architecture = read_architecture(config.model.architecture or {})
    layout = settle_layout(config.parallel, architecture, rank_count(config))
    return Job(task, config, architecture, layout, *what_trains(config, architecture))


def _round_rows(config: Config, architecture: Architecture) -> int:
    """A step's rows are a multiple of this. Before the layout is chosen, each rank may need rows of its own."""
    if config.parallel.auto:
        return rank_count(config) * config.train.micro_batch
    layout = settle_layout(config.parallel, architecture, rank_count(config))
    return layout.dp * config.train.micro_batch * micro_batch_multiple(layout)


def _settle_paths(config: Config) -> None:
    model = config.model
    if model.processor:
        model.processor = checked_source("model.processor", model.processor)
    config.run.dir = str(typed_path("run.dir", str(config.run.dir)))


def _check_together(config: Config, architecture: Architecture) -> None:
    model, optim, experts = config.model, config.optim, architecture.decoder.experts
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
