"""Refuse a job that the planner says cannot fit its machines, and name the commands that do run there."""

import shlex
from collections.abc import Callable, Sequence

from vlmkit.base.allocation import allocation
from vlmkit.base.errors import InputError
from vlmkit.base.hardware import visible_gpus
from vlmkit.job.job import Job, Task
from vlmkit.planning.devices import device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.work import assumed_rows

_SHORT = ("data.seq_length=512", "train.steps=3")
_LIGHTER = (
    ("parallel=single",),
    ("parallel=single", "train.precision=bf16", "freeze=projector_only"),
)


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
        return None
    fullest = estimate.stages if device.is_cpu else [max(estimate.stages, key=sum)] * layout.stages
    held = device.tensor_bytes([sum(stage[:3]) for stage in fullest], layout, devices)
    needs, state, rest, runtime, memory = (
        f"{size / 2**30:,.1f} GiB"
        for size in (estimate.needed, held, estimate.tensors - held, estimate.allowance, device.memory)
    )
    what = "weights" if job.task == Task.EVAL else "weights, gradients and optimizer state"
    where = f"for {devices} CPU process{'es' if devices > 1 else ''}, and this machine" if device.is_cpu else ""
    is_assumed = launcher.kind == "slurm" and not joined and not config.plan.gpu
    other_gpus = ", and if your GPUs differ, with plan.gpu" if is_assumed else ""
    return (
        f"{config.name} needs {needs} {where or f'on each {device.name}, which'} has {memory}: {state} for {what} in "
        f"{config.train.precision}, {rest} for rows of {assumed_rows(config, job.architecture).row_tokens:,} tokens "
        f"and {runtime} for the runtime.\n"
        f"(If your rows are shorter, say so with plan.row_tokens{other_gpus}."
        " launcher.check_fit=false skips this check.)"
    )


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
    options = [next(filter(fits, choices), None) for choices in (rehearsals, lighter)]
    commands = [f"  {shlex.join(['vlmkit', job.task, *words, *extra])}" for extra in options if extra]
    cluster = job.config.sized_for
    sized = f"The recipe is sized for {cluster.nodes * cluster.devices} H100 GPUs of 80 GB; `vlmkit plan` tries others."
    if not job.config.has_recipe:
        sized = "`vlmkit plan --gpu NAME` tries other machines."
    raise InputError("\n".join([lack, sized, "These run here:", *commands] if commands else [lack, sized]))
