"""Megatron's distributed checkpoints. Each rank reads and writes only its blocks, so any layout opens them."""

import contextlib
import itertools
import math
import pickle
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, CheckpointingException, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistLoadShardedStrategy,
    mcore_to_pyt_state_dict,
)
from megatron.core.safe_globals import SafeDCPUnpickler
from torch.distributed.checkpoint import CheckpointException
from torch.futures import Future

from vlmkit.base.errors import RunError
from vlmkit.base.files import flush_to_disk
from vlmkit.parallel.groups import Grid, data_parallel_group, is_first_copy
from vlmkit.runs.checkpoint_files import FILE_BYTES, checksum, commit, partial_folder
from vlmkit.weights.placement import Placed
from vlmkit.weights.stored import StoredWeights


def weights_to_write(parameters: Iterable[Placed], grid: Grid) -> Iterator[Placed]:
    """Data-parallel ranks hold the same weights, so they take turns."""
    for turn, placed in enumerate(parameters):
        peers = data_parallel_group(placed.local, grid)
        if is_first_copy(placed.local, grid) and turn % peers.size() == peers.rank():
            yield placed


def host_copy(tensors: Iterable[Placed]) -> list[Placed]:
    """Return the tensors as they are now, to be written while training changes them."""
    return [replace(placed, local=placed.local.detach().to("cpu", copy=True)) for placed in tensors]


def save_checkpoint(
    folder: Path, tensors: Iterable[Placed], state: dict[str, Any], group: dist.ProcessGroup | None = None
) -> None:
    """The folder appears whole or not at all. All ranks call this, each with the blocks that it alone writes.

    With a `group` of its own, it can run in a thread beside training.
    """
    partial, rank = partial_folder(folder), dist.get_rank()
    try:
        _write_tensors(partial, tensors, group)
        if rank == 0:
            save_config(CheckpointingConfig("torch_dist", 1), str(partial))
            flush_to_disk(partial / "metadata.json")
        own = [*partial.glob(f"__{rank}_*"), *(partial.glob("*metadata*") if rank == 0 else ())]
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, {path.name: checksum(path) for path in own}, group)
        if rank == 0:
            commit(folder, state, {name: sums for share in shares for name, sums in share.items()})
    except (OSError, CheckpointException) as error:
        shutil.rmtree(partial, ignore_errors=True)  # On a full disk, this also makes room for the logs.
        raise RunError(
            f"cannot write {folder}: {_cause(error)}. Earlier checkpoints are untouched; "
            "make room or mend the disk, and the same command goes on from the last one"
        ) from error


def _block_bytes(item: Any) -> int:
    """An item's own `tensor_storage_size` is that of the whole tensor."""
    data = item.tensor_data
    return math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        """torch keeps its host copy of each tensor until their file is closed, so a rank writes several."""
        ends = itertools.accumulate(_block_bytes(item) for item in plan.items)
        files = itertools.groupby(zip(plan.items, ends, strict=True), lambda pair: pair[1] // FILE_BYTES)
        written: Future[list[Any]] = Future()
        results = []
        try:
            for number, (_, pairs) in enumerate(files):
                names = replace(plan.storage_data, prefix=plan.storage_data.prefix + (f"{number}_" if number else ""))
                own = replace(plan, items=[item for item, _ in pairs], storage_data=names)
                results += super().write_data(own, planner).wait()
        except RuntimeError as error:  # torch.save hides a failed write behind an error of its own.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        written.set_result(results)
        return written


def _write_tensors(folder: Path, tensors: Iterable[Placed], group: dist.ProcessGroup | None) -> None:
    """What Megatron's `save` does, but on a given group. The planner checks that the blocks cover each tensor once."""
    by_key: dict[str, list[Any]] = defaultdict(list)
    for shard in _sharded(tensors).values():
        by_key[shard.key].append(shard)
    if dist.get_rank() == 0:  # Megatron's own `load` looks for this.
        common = ShardedObject("common_state", {}, (1,), (0,))
        by_key[common.unique_key].append(common)
    dcp.save(
        mcore_to_pyt_state_dict(by_key),
        storage_writer=_Writer(folder, per_thread_copy_ahead=0),  # Copying ahead would touch GPU 0.
        planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        process_group=group,
    )


def load_tensors(folder: Path, tensors: Iterable[Placed]) -> None:
    """Fill the tensors in place. The strategy is called directly, as `load` would unpickle more than the index."""
    with _loading(folder):
        TorchDistLoadShardedStrategy().load(_sharded(tensors), str(folder))


class SavedWeights(StoredWeights):
    """The tensors of one checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _index(self) -> Any:
        with (self._folder / ".metadata").open("rb") as stream:
            return SafeDCPUnpickler(stream).load()

    @cached_property
    def keys(self) -> frozenset[str]:
        with _loading(self._folder):
            entries = self._index.state_dict_metadata.items()
        return frozenset(key for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata))

    def read(self, key: str) -> torch.Tensor:
        """The steps of `dcp.load`, which would read the whole index again for each tensor."""
        with _loading(self._folder):
            entry = self._index.state_dict_metadata[key]
            tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            reader = dcp.FileSystemReader(self._folder)
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            reader.set_up_storage_reader(self._index, True)
            planner.set_up_planner({key: tensor}, self._index, True)
            reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor

    def load_into(self, parameters: Iterable[Placed]) -> None:
        load_tensors(self._folder, parameters)


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, pickle.UnpicklingError, CheckpointException, CheckpointingException) as error:
        raise RunError(
            f"cannot load {folder}, though its files passed their checksums: {_cause(error)}. "
            "Check the free memory and the disk, and run again"
        ) from error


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
