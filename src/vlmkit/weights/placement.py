"""Which blocks of the model's global tensors this rank holds, as Megatron's sharded state dict tells."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory


@dataclass(frozen=True)
class Slab:
    """A box of a global tensor, whose entries lie together in a local one from `start` on."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    start: int

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offset, self.shape, strict=True))

    def view(self, local: torch.Tensor) -> torch.Tensor:
        return local.detach().view(-1)[self.start : self.start + math.prod(self.shape)].view(self.shape)

    def within(self, entries: range) -> Iterator["Slab"]:
        """Yield the boxes that a stretch of the local tensor covers, with `start` counted from that stretch."""
        low, high = max(0, entries.start - self.start), min(math.prod(self.shape), entries.stop - self.start)
        while low < high:
            # The largest box that begins at `low`: whole rows of the outermost axis that has one left.
            strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
            axis = next(axis for axis, stride in enumerate(strides) if low % stride == 0 and low + stride <= high)
            corner = [low // stride % size for stride, size in zip(strides, self.shape, strict=True)]
            count = min((high - low) // strides[axis], self.shape[axis] - corner[axis])
            offset = tuple(base + step for base, step in zip(self.offset, corner, strict=True))
            yield Slab(offset, (1,) * axis + (count, *self.shape[axis + 1 :]), self.start + low - entries.start)
            low += count * strides[axis]


@dataclass(frozen=True)
class Placed:
    """A local tensor, and where its entries belong in the global tensor `key`."""

    key: str
    global_shape: tuple[int, ...]
    local: torch.Tensor
    blocks: tuple[Slab, ...]

    def stretch(self, entries: range, values: torch.Tensor, key_prefix: str = "") -> "Placed":
        """Place `values`, which stand for a stretch of the local tensor, as an optimizer's shard does."""
        blocks = tuple(part for block in self.blocks for part in block.within(entries))
        return Placed(key_prefix + self.key, self.global_shape, values, blocks)


def placed_parameters(chunks: Iterable[Any]) -> list[Placed]:
    placed = []
    for chunk in chunks:
        for entry in chunk.sharded_state_dict().values():
            parameter = entry.data
            if isinstance(parameter, torch.nn.Parameter):
                shards = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
                blocks = tuple(_block(shard, parameter) for shard in shards)
                placed.append(_without_padding(Placed(entry.key, tuple(shards[0].global_shape), parameter, blocks)))
    return placed


def _without_padding(placed: Placed) -> Placed:
    """So that a vocabulary is stored alike under every layout."""
    if not (rows := vars(placed.local).get("stored_rows")):
        return placed
    (block,), width = placed.blocks, placed.global_shape[1]
    own = replace(block, shape=(min(block.shape[0], rows - block.offset[0]), width))
    return replace(placed, global_shape=(rows, width), blocks=(own,))


def _block(shard: Any, parameter: torch.Tensor) -> Slab:
    shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    return Slab(tuple(shard.global_offset), shape, shard.data.storage_offset() - parameter.storage_offset())
