"""A band's attention on each of torch's kernels. All take and give [length, heads, size]."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from vlmkit.parallel.band import Band, Stretch

aten = torch.ops.aten


def _as_batch(rows: torch.Tensor) -> torch.Tensor:
    """[length, heads, size] to [1, heads, length, size]."""
    return rows.transpose(0, 1).unsqueeze(0)


def _pieces(stretches: Sequence[Stretch]) -> Iterator[tuple[slice, slice]]:
    """Where each one's queries lie among the queries, and its keys among the keys."""
    ends = itertools.accumulate(len(stretch.queries) for stretch in stretches)
    for end, (queries, keys, _) in zip(ends, stretches, strict=True):
        yield slice(end - len(queries), end), slice(keys.start, keys.stop)


def with_flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, band: Band) -> torch.Tensor:
    """Its window is counted from each segment's last query and key. Images' rows are then done again, both ways."""

    def attend(queries: torch.Tensor, two_way: bool) -> Any:
        _, rows, own, seen = band.packed(two_way, query.device)
        # Indexing adds up a row's gradients in fp32 and in order, which `index_select` does not.
        keys, values = ((each if rows is None else each[rows]).contiguous() for each in (key, value))
        most = max(own.lengths), max(seen.lengths)
        options: dict[str, Any] = {"enable_gqa": True} if query.shape[1] > key.shape[1] else {}
        options["window_size"] = band.window - 1 if band.window else -1, most[0] if two_way else 0
        return varlen.varlen_attn(queries.contiguous(), keys, values, own.boundaries, seen.boundaries, *most, **options)

    output = attend(query, two_way=False)
    if not band.images:
        return output
    rows = band.packed(True, query.device).query_rows
    return output.index_copy(0, rows, attend(query[rows], two_way=True))


def with_sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, band: Band) -> torch.Tensor:
    """For the types and head sizes that flash attention lacks."""
    outputs = (
        F.scaled_dot_product_attention(_as_batch(query[own]), _as_batch(key[seen]), _as_batch(value[seen]), mask)
        for (own, seen), mask in zip(_pieces(band.tiles), band.masks(query.dtype, query.device), strict=True)
    )
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


class TiledOnCpu(torch.autograd.Function):
    """Autograd would make a gradient of the whole row for each tile's keys."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, band: Band) -> torch.Tensor:
        output, log_sums = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.tiles = list(zip(_pieces(band.tiles), band.masks(torch.float32, query.device), strict=True))
        for (own, seen), mask in ctx.tiles:
            inputs = map(_as_batch, (query[own], key[seen], value[seen]))
            results = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask)
            output[own], log_sums[own] = (each[0].transpose(0, 1) for each in results)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        of_query, (of_key, of_value) = query.new_empty(query.shape), log_sums.new_zeros(2, *key.shape)
        for (own, seen), mask in ctx.tiles:
            inputs = map(_as_batch, (gradient[own], query[own], key[seen], value[seen], output[own], log_sums[own]))
            parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, 0.0, False, attn_mask=mask)
            of_query[own], of_own_key, of_own_value = (each[0].transpose(0, 1) for each in parts)
            of_key[seen] += of_own_key
            of_value[seen] += of_own_value
        return of_query, of_key.to(key.dtype), of_value.to(value.dtype), None
