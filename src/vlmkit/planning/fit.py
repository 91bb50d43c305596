"""Refuse a job whose training state cannot fit this machine, and name the commands that do run here."""

import shlex
from collections.abc import Callable, Sequence

from vlmkit.errors import InputError
from vlmkit.planning.allocation import allocation
from vlmkit.planning.hardware import host_memory, visible_gpus
from vlmkit.planning.job import Job, Task
from vlmkit.planning.memory import state_bytes

_USABLE_SHARE = 0.9  # The rest is the least that activations and the runtime need.
_H100_BYTES = 80 << 30
_PROCESS_BYTES = 600 << 20  # What a rank holds once it has imported torch and Megatron.
_SHORT = ("data.seq_length=512", "train.steps=3")
_LIGHTER = (
    ("parallel=single",),
    ("parallel=single", "train.precision=bf16", "freeze=projector_only"),
)


def shortfall(job: Job) -> str | None:
    """Return what the job needs and the machine lacks, if anything."""
    config, layout = job.config, job.layout
    frozen = job.frozen if job.task == Task.TRAIN else frozenset(job.architecture.weights)
    stages = state_bytes(job.architecture, layout, str(config.train.precision), frozen)
    devices, joined, runtime = config.launcher.devices or 1, allocation(), 0
    if config.launcher.kind == "slurm" and not joined:
        if config.launcher.accelerator != "cuda":  # The nodes' memory is not known here.
            return None
        needed, memory, where = max(stages), _H100_BYTES, "on each GPU, and an H100 has"
    elif config.launcher.accelerator == "cuda":
        gpus = visible_gpus()
        if devices > len(gpus) and not (joined and joined.binds_gpus):
            return f"{config.name} with {layout} needs {devices} GPUs, and this machine has {len(gpus)}."
        needed, memory, where = max(stages), min(gpu.memory for gpu in gpus), f"on each {gpus[0].name}, which has"
    else:
        needed, memory = sum(stages) * layout.ranks_per_stage * devices // layout.world, host_memory()
        runtime = devices * _PROCESS_BYTES
        where = f"and {runtime / 2**30:.1f} GiB for {devices} CPU process{'es' * (devices > 1)}; this machine has"
    if not config.launcher.check_fit or needed + runtime <= _USABLE_SHARE * memory:
        return None
    state = "weights, gradients and optimizer state" if job.task == Task.TRAIN else "weights"
    return (
        f"{config.name} needs {needed / 2**30:,.1f} GiB for {state} in {config.train.precision} {where} "
        f"{memory / 2**30:,.1f} GiB. (launcher.check_fit=false skips this check.)"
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
    options = [next(filter(fits, choices), None) for choices in (rehearsals, [(*extra, *short) for extra in _LIGHTER])]
    commands = [f"  {shlex.join(['vlmkit', job.task, *words, *extra])}" for extra in options if extra]
    cluster = job.config.sized_for
    lines = [lack, f"The recipe is sized for {cluster.nodes * cluster.devices} H100 GPUs of 80 GB."]
    raise InputError("\n".join(lines + ["These run here:"] * bool(commands) + commands))
