"""The ranks as one party: how they meet, and how they come to one answer, such as the checkpoint to start from."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from vlmkit.base.errors import InputError
from vlmkit.base.text import shown
from vlmkit.config.keys import flatten
from vlmkit.job.job import Job
from vlmkit.parallel import groups
from vlmkit.runs.checkpoint_files import checksum, damage
from vlmkit.runs.run import Run

_LEAST_PATIENCE = timedelta(minutes=30)
_SECONDS_TO_APPEAR = 65  # NFS remembers a folder's names for up to a minute.
_NO_LIMIT = timedelta(days=7)


def patience(job: Job) -> timedelta:
    """How long a collective waits: longer than the stall guard, which ends a job with more to show."""
    seconds = job.config.train.stall_seconds
    return max(_LEAST_PATIENCE, timedelta(seconds=2 * seconds)) if seconds else _NO_LIMIT


def from_all[T](value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def connected(job: Job) -> Iterator[None]:
    world = job.layout.world
    groups.connect(groups.local_device(job.config.launcher.accelerator), world, patience(job))
    try:
        _check_one_config(job)
        yield
    except BaseException:
        if world == 1:  # With other ranks, leaving could wait for ever; the process ends instead.
            groups.leave()
        raise
    groups.leave()


def check_shared(folder: Path) -> None:
    """Find out now, and not at the first save, if some rank cannot see what the first one writes."""
    probe = folder / from_all(f".shared_{uuid.uuid4().hex}")[0]
    if dist.get_rank() == 0:
        probe.touch()
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    dist.barrier()
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = from_all(probe.exists())
    if dist.get_rank() == 0:
        probe.unlink()
    if not all(seen):
        raise InputError(f"rank {seen.index(False)} does not see {folder}; put run.dir on a disk that all nodes share")


def check_same_data(identity: dict[str, Any]) -> None:
    """Machines with different copies at one path would repeat some samples and never see others."""
    first, *others = from_all(identity)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise InputError(f"ranks 0 and {rank} read different training data; give each machine the same copy")


def _check_one_config(job: Job) -> None:
    """Machines that were started with different commands would train on in silence, and wrongly."""
    keys = {key: value for key, value in flatten(dataclasses.asdict(job.config)) if not key.startswith("launcher.")}
    first, *others = from_all(keys)
    for rank, other in enumerate(others, start=1):
        for key in first:
            if other.get(key) != first[key]:
                raise InputError(
                    f"rank 0 has {key}={first[key]} and rank {rank} has {key}={other.get(key)}; "
                    "give each machine the same command, but for launcher.node_rank"
                )


def newest_sound_step(run: Run, say: Callable[[str], None]) -> int:
    """Return 0 if the run has no checkpoint."""
    steps = from_all(run.saved_steps())
    if any(each != steps[0] for each in steps):
        raise InputError(f"the machines see different checkpoints in {run.path}; put run.dir on a disk that they share")
    damaged: list[str] = []
    for step in reversed(steps[0]):
        if not (found := shared_damage(run.checkpoint(step))):
            for report in damaged:
                say(f"Warning: {report}. Using step {step} instead.")
            return step
        damaged.append(f"{shown(run.checkpoint(step))} is damaged: {found}")
    if damaged:
        raise InputError("\n".join([*damaged, "No checkpoint is sound. Restore one, or choose another run.dir."]))
    return 0


def was_validated(run: Run, step: int) -> bool:
    lines = run.read_metrics() if dist.get_rank() == 0 else []
    return from_all(any(line["step"] == step and "val_loss" in line for line in lines))[0]


def _shares[T](work: Callable[[int, int], T]) -> list[T]:
    """Return `work(rank, ranks)` of each rank."""
    return from_all(work(dist.get_rank(), dist.get_world_size())) if dist.is_initialized() else [work(0, 1)]


def shared_damage(checkpoint: Path) -> str | None:
    return next(filter(None, _shares(lambda rank, ranks: damage(checkpoint, rank, ranks))), None)


def shared_checksums(files: Sequence[Path]) -> list[dict[str, int]]:
    try:
        shares = _shares(lambda rank, ranks: [checksum(file) for file in files[rank::ranks]])
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}); restore it from its source") from None
    return [shares[number % len(shares)][number // len(shares)] for number in range(len(files))]
