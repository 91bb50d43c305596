"""Find the sound checkpoint that a task starts from. The ranks share the reading, if there is a process group."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch.distributed as dist

from vlmkit.base.errors import InputError
from vlmkit.base.text import shown
from vlmkit.engine.ranks import from_all
from vlmkit.runs.checkpoint_files import checksum, damage
from vlmkit.runs.run import Run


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
