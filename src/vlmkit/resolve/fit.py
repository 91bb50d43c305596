"""Ask the planner for the layout of `parallel=auto`, and refuse a job that it says cannot fit its machines."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.base.hardware import allocation, host_memory, visible_gpus
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import Config
from vlmkit.job.job import Job, Task
from vlmkit.planning.devices import device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.host import held_bytes
from vlmkit.planning.search import RECOMPUTE, Search, as_words, keys_of, layout_keys, worth_typing
from vlmkit.planning.work import assumed_rows
from vlmkit.resolve.machine import rank_count
from vlmkit.resolve.ways import Way, way_lines, ways_to_fit

CHOSEN = {"parallel.auto": False}
_SHORT = ("data.seq_length=512", "train.steps=3")
_LIGHTER = (
    ("parallel=single",),
    ("parallel=single", "train.precision=bf16", "freeze=projector_only"),
)


def leaves_layout_open(config: Config) -> bool:
    return config.parallel.auto or "parallel.auto" in config.choose


def fixed_keys(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """Return the typed keys of the layout and, under `auto`, the degrees that a recipe sets beside it."""
    defaults = layout_keys(Config())
    return {
        key: value
        for key, value in layout_keys(config).items()
        if value is not None
        and (key in typed or (config.parallel.auto and key != RECOMPUTE and value != defaults[key]))
    }


def with_best_layout(job: Job, typed: Collection[str], elsewhere: bool) -> tuple[Config, str]:
    """Return the job's config with the choice, and a line about it. If nothing fits, it is the nearest miss."""
    config, ranks = job.config, rank_count(job.config)
    device, fixed = device_of(config, elsewhere), fixed_keys(config, typed)
    search = Search(planner_of(job, device), fixed)
    chosen = next(iter(search.best(ranks, 1)), None)
    if not (chosen or config.has_recipe or device.is_cpu or "optim.offload" in typed):
        offloading = replace(job, config=with_keys(config, {"optim.offload": True}))
        if chosen := next(iter(Search(planner_of(offloading, device), fixed).best(ranks, 1)), None):
            config = offloading.config
    chosen = chosen or search.lightest(ranks)
    if not chosen:
        given = f" with {' '.join(as_words(fixed))}" if fixed else ""
        raise InputError(
            f"parallel=auto finds no layout of {config.name}{given} that shares train.global_batch="
            f"{config.train.global_batch} among {ranks} ranks; change the batch, the degrees or the number of ranks"
        )
    config = with_keys(config, keys_of(chosen, job.architecture.decoder.layers) | CHOSEN)
    planned = f"{chosen.peak / 2**30:,.2f} GiB planned on each of {ranks} x {device.name}"
    offload = " optim.offload=true" * (config.optim.offload and not job.config.optim.offload)
    return config, f"parallel=auto chose {shown_layout(config)}{offload}, with {planned}"


def shown_layout(config: Config) -> str:
    return shlex.join(worth_typing(layout_keys(config)))


def shortfall(job: Job) -> str | None:
    """Return what the job needs and the machine lacks, if anything."""
    config, layout, launcher = job.config, job.layout, job.config.launcher
    devices, joined = launcher.devices or 1, allocation()
    if launcher.kind == "slurm" and not joined:
        if launcher.accelerator != "cuda":  # The nodes' memory is not known here.
            return None
    elif (
        launcher.accelerator == "cuda" and devices > len(gpus := visible_gpus()) and not (joined and joined.binds_gpus)
    ):
        return f"{config.name} with {layout} needs {devices} GPUs, and this machine has {len(gpus)}."
    if not launcher.check_fit:
        return None
    device = device_of(config)
    estimate = planner_of(job, device).estimate(layout, config.train.recompute)
    if estimate.fits:
        is_here = not device.is_cpu and (launcher.kind != "slurm" or joined)
        if is_here and config.optim.offload and (on_host := held_bytes(job, device)) > host_memory():
            return (
                f"optim.offload needs {on_host / 2**30:,.1f} GiB of host memory, and this machine has "
                f"{host_memory() / 2**30:,.1f} GiB in all."
            )
        return None
    fullest = estimate.stages if device.is_cpu else [max(estimate.stages, key=sum)] * layout.stages
    held = device.tensor_bytes([sum(stage[:3]) for stage in fullest], layout, devices)
    needs, own, rest, runtime, memory = (
        f"{size / 2**30:,.1f} GiB"
        for size in (estimate.needed, held, estimate.tensors - held, estimate.allowance, device.memory)
    )
    what = "weights" if job.task == Task.EVAL else "weights, gradients and optimizer state"
    where = f"for {devices} CPU process{'es' if devices > 1 else ''}, and this machine" if device.is_cpu else ""
    is_assumed = launcher.kind == "slurm" and not joined and not config.plan.gpu
    other_gpus = ", and if your GPUs differ, with plan.gpu" if is_assumed else ""
    return (
        f"{config.name} needs {needs} {where or f'on each {device.name}, which'} has {memory}: {own} for {what} in "
        f"{config.train.precision}, {rest} for rows of {assumed_rows(config, job.architecture).row_tokens:,} tokens "
        f"and {runtime} for the runtime.\n"
        f"(If your rows are shorter, say so with plan.row_tokens{other_gpus}."
        " launcher.check_fit=false skips this check.)"
    )


def _ways(job: Job, words: Sequence[str], settle: Callable[[Sequence[str]], Job]) -> list[Way]:
    """With too few GPUs, those from the layout that `parallel=auto` takes on them."""
    launcher, first = job.config.launcher, []
    if launcher.accelerator == "auto":
        return []
    if launcher.accelerator == "cuda" and launcher.kind != "slurm" and (launcher.devices or 1) > len(visible_gpus()):
        try:
            job = settle([*words, *(first := ["parallel=auto"])])
        except InputError:
            return []
        if shortfall(job) is None:
            return [Way(first, 0, keeps_result=True)]
    return [way._replace(overrides=first + way.overrides) for way in ways_to_fit(job, device_of(job.config))]


def check_fit(job: Job, words: Sequence[str], settle: Callable[[Sequence[str]], Job]) -> None:
    """`settle` turns other words into a job, so that only commands that pass this check are suggested."""
    if (lack := shortfall(job)) is None:
        return

    def fits(extra: Sequence[str]) -> bool:
        try:
            return shortfall(settle([*words, *extra])) is None
        except InputError:
            return False

    on_cpu = job.config.launcher.accelerator == "cpu"
    short = (*_SHORT, "train.global_batch=1") if on_cpu and job.task == Task.TRAIN else ()
    rehearsals = (("scale=tiny",), ("scale=tiny", "launcher.accelerator=cpu"))
    lighter = [(*extra, *short) for extra in _LIGHTER]
    if not on_cpu:
        lighter.insert(0, ("parallel=auto",))
    if not job.config.has_recipe:
        lighter = [("peft=lora",), ("peft=lora", "train.precision=bf16"), *lighter]
    if ways := [way for way in _ways(job, words, settle) if fits(way.overrides)]:
        lack = "\n".join([lack, *way_lines(ways)])
    options = [next(filter(fits, choices), None) for choices in (rehearsals, lighter)]
    commands = [f"  {shlex.join(['vlmkit', job.task, *words, *extra])}" for extra in options if extra]
    cluster = job.config.sized_for
    sized = f"The recipe is sized for {cluster.nodes * cluster.devices} H100 GPUs of 80 GB; `vlmkit plan` tries others."
    if not job.config.has_recipe:
        sized = "`vlmkit plan --gpu NAME` tries other machines."
    raise InputError("\n".join([lack, sized, "These run here:", *commands] if commands else [lack, sized]))
