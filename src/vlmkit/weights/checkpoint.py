"""Megatron's distributed checkpoints. Each rank reads and writes only its blocks, so any layout opens them."""

import json
import pickle
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch.distributed.checkpoint import CheckpointException

from vlmkit.config.run_folder import read_versioned
from vlmkit.errors import InputError, RunError
from vlmkit.parallel.groups import Grid
from vlmkit.parallel.replicas import data_parallel_group, is_first_copy
from vlmkit.weights.placement import Placed

CHECKPOINT_FORMAT = 1
_STATE_FILE = "state.json"


def weights_to_write(parameters: Iterable[Placed], grid: Grid) -> Iterator[Placed]:
    """Data-parallel ranks hold the same weights, so they take turns."""
    for turn, placed in enumerate(parameters):
        peers = data_parallel_group(placed.local, grid)
        if is_first_copy(placed.local, grid) and turn % peers.size() == peers.rank():
            yield placed


def save_checkpoint(folder: Path, tensors: Iterable[Placed], state: dict[str, Any]) -> None:
    """The folder appears whole or not at all. All ranks call this, each with the blocks that it alone writes."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        if dist.get_rank() == 0:
            for stale in folder.parent.glob(".*.partial"):
                shutil.rmtree(stale)
            partial.mkdir(parents=True)
        dist.barrier()
        # The save planner itself checks that the blocks cover each tensor exactly once.
        dist_checkpointing.save(_sharded(tensors), str(partial), validate_access_integrity=False)
        if dist.get_rank() == 0:
            (partial / _STATE_FILE).write_text(json.dumps({"format": CHECKPOINT_FORMAT} | state, indent=2) + "\n")
            partial.rename(folder)
    except (OSError, CheckpointException) as error:
        raise RunError(f"cannot write {folder}: {_cause(error)}. Earlier checkpoints are untouched") from error
    dist.barrier()


def remove_checkpoint(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))  # A crash leaves no half under its name.


def load_tensors(folder: Path, tensors: Iterable[Placed]) -> None:
    """Fill the tensors in place. The strategy is called directly, as `load` would unpickle more than the index."""
    try:
        TorchDistLoadShardedStrategy().load(_sharded(tensors), str(folder))
    except (OSError, KeyError, pickle.UnpicklingError, CheckpointException, CheckpointingException) as error:
        raise InputError(
            f"cannot read {folder}: {_cause(error)}. Remove it to go on from the checkpoint before"
        ) from error


def read_state(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / _STATE_FILE, CHECKPOINT_FORMAT)


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return f"{type(error).__name__}: {str(error)[:200]}"


def _sharded(tensors: Iterable[Placed]) -> dict[str, ShardedTensor]:
    return {
        f"{placed.key}@{block.offset}#{number}": ShardedTensor(
            placed.key,
            block.view(placed.local),
            placed.local.dtype,
            block.shape,
            placed.global_shape,
            block.offset,
            None,
        )
        for number, placed in enumerate(tensors)
        for block in placed.blocks
    }
