"""Moving a packed sequence between the ranks that share it, and from stage to stage.

A sequence is padded to tp x cp equal, contiguous shards. Context rank c owns shards [c * tp, (c + 1) * tp), and under
sequence parallelism each of its tensor ranks keeps one. For attention, the context ranks trade their tokens for a share
of the heads, so each sees whole samples and does the same causal work, however the row is packed.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.transformer import TransformerConfig

from vlmkit.parallel.groups import Grid

Shape = tuple[int, int, int]


def own_shard(grid: Grid) -> range:
    """The one shard that is this rank's alone."""
    rank = grid.decoder.tp_cp.rank()
    return range(rank, rank + 1)


def context_shards(grid: Grid) -> range:
    first = grid.decoder.cp.rank() * grid.layout.tp
    return range(first, first + grid.layout.tp)


def tower_shards(grid: Grid) -> range:
    """The shards that the tower's tensor ranks gather for a product."""
    first = grid.tower.cp.rank() * grid.layout.encoder_tp
    return range(first, first + grid.layout.encoder_tp)


def decoder_shards(grid: Grid) -> range:
    """The shards whose hidden states this rank holds between decoder layers."""
    return own_shard(grid) if grid.layout.sp else context_shards(grid)


def take(sequence: torch.Tensor, shards: range, grid: Grid) -> torch.Tensor:
    length = len(sequence) // grid.layout.sequence_shards
    return sequence[shards.start * length : shards.stop * length]


def gather_shards(shard: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the whole sequence. Gradients from all ranks add up."""
    return tensor_parallel.gather_from_sequence_parallel_region(shard, group=grid.decoder.tp_cp)


def gather_for_decoder(shard: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the whole of a sequence that each rank will add to its decoder shards."""
    whole = gather_shards(shard, grid)
    repeats = len(decoder_shards(grid))  # Without sequence parallelism, each tensor rank sends back the same gradient.
    if repeats > 1 and whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / repeats)
    return whole


def to_decoder_shards(shard: torch.Tensor, grid: Grid) -> torch.Tensor:
    """From this rank's own shard of a sequence to the shards that it holds between decoder layers."""
    if grid.layout.sp:
        return shard
    return tensor_parallel.gather_from_sequence_parallel_region(
        shard, tensor_parallel_output_grad=False, group=grid.decoder.tp
    )


def select_for_output_layer(hidden: torch.Tensor, rows: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return rows of this context rank's hidden states on each tensor rank, for its slice of the vocabulary."""
    if grid.layout.sp:
        return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=grid.decoder.tp).index_select(0, rows)
    return tensor_parallel.copy_to_tensor_model_parallel_region(hidden.index_select(0, rows), group=grid.decoder.tp)


def exchanged_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """Return the query and key-value heads that `tokens_to_heads` leaves on each rank."""
    if heads % ranks:
        return math.ceil(heads / ranks), math.ceil(heads / ranks)
    return heads // ranks, math.lcm(kv_heads, ranks) // ranks


def tokens_to_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, group: dist.ProcessGroup
) -> tuple[torch.Tensor, ...]:
    """[local tokens, heads, size] to [all tokens, local heads, size]."""
    ranks = group.size()
    if ranks == 1:
        return query, key, value
    heads, kv_heads = query.shape[1], key.shape[1]
    kept, kept_kv = exchanged_heads(heads, kv_heads, ranks)
    # Key-value heads are repeated until the ranks divide them. Failing that, zero heads make up the number.
    repeats = min(kept_kv * ranks, heads) // kv_heads
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    parts = [query, key, value]
    if missing := kept * ranks - heads:
        parts = [F.pad(part, (0, 0, 0, missing)) for part in parts]
    # One exchange for all three, or two where the keys are another sequence's.
    together = [parts] if len(query) == len(key) else [parts[:1], parts[1:]]
    query, key, value = (part for same_length in together for part in _exchange(same_length, group))
    return query, key, value.contiguous()  # The rotary replaces the other two, so their buffer can go.


def to_own_heads(parts: list[torch.Tensor], group: dist.ProcessGroup) -> tuple[torch.Tensor, ...]:
    """The same for tensors that have the same heads, and any sizes."""
    if group.size() == 1:
        return tuple(parts)
    joined = F.pad(torch.cat(parts, dim=2), (0, 0, 0, -parts[0].shape[1] % group.size()))
    return _exchange([joined], group)[0].split([part.shape[2] for part in parts], dim=2)


def own_heads(weights: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Of [heads, ...], those that `to_own_heads` leaves on this rank."""
    if group.size() == 1:
        return weights
    padded = torch.cat([weights, weights.new_zeros(-len(weights) % group.size(), *weights.shape[1:])])
    return padded.chunk(group.size())[group.rank()]


def _exchange(parts: list[torch.Tensor], group: dist.ProcessGroup) -> tuple[torch.Tensor, ...]:
    by_rank = [part.unflatten(1, (group.size(), -1)).transpose(0, 1) for part in parts]
    return tensor_parallel.all_to_all(group, torch.cat(by_rank, dim=2).flatten(0, 1)).split(
        [part.shape[2] for part in by_rank], dim=1
    )


def heads_to_tokens(output: torch.Tensor, heads: int, group: dist.ProcessGroup) -> torch.Tensor:
    if group.size() == 1:
        return output
    by_rank = tensor_parallel.all_to_all(group, output).unflatten(0, (group.size(), -1))
    return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]


class PlannedCommunicator(P2PCommunicator):
    """Passes one step's pipeline messages, whose shapes each stage works out from the batch.

    Megatron's own sends each shape ahead of its tensor. That makes the host wait for the device, and it deadlocks an
    interleaved pipeline with as many micro-batches as stages.
    """

    def __init__(
        self, grid: Grid, config: TransformerConfig, micro_batches: int, shape_into: Callable[[int, int], Shape]
    ) -> None:
        """`shape_into(micro_batch, chunk)` is the shape of the message that a chunk receives."""
        super().__init__(grid.decoder.pp, config)
        chunks, last = grid.chunks, len(grid.layout.stage_layers) - 1
        order = get_schedule_table(micro_batches, len(chunks), grid.layout.stages)
        self._activations = (shape_into(batch, chunks[turn]) for batch, turn in order if chunks[turn] > 0)
        self._gradients = (
            shape_into(batch, chunks[-1 - turn] + 1) for batch, turn in order if chunks[-1 - turn] < last
        )

    def _communicate_shapes(
        self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape | None, Shape | None]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
