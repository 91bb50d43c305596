"""Checksums of files that all ranks see. The ranks share the reading; with no process group, one process does it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch.distributed as dist

from vlmkit.base.errors import InputError
from vlmkit.engine.ranks import from_all
from vlmkit.runs.checkpoint_files import checksum, damage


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
