"""Attention over a packed sequence, as the `core_attention` of Megatron's SelfAttention. No mask is ever built."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch.nn.attention import varlen

from vlmkit.data.batch import Segments
from vlmkit.nn.context import DecoderContext, SequenceContext
from vlmkit.nn.cpu_attention import WORTHWHILE_LENGTHS, BlockedCausalAttention
from vlmkit.nn.linear import remade_by
from vlmkit.nn.norms import rms_norm
from vlmkit.parallel.sequence import exchanged_heads, heads_to_tokens, tokens_to_heads

_VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


@dataclass(frozen=True)
class AttentionKind:
    causal: bool
    rotary: bool = True
    chunked: bool = False
    weightless_qk_norm: bool = False
    windowed: bool = False


# Takes query, key and value as [length, heads, size], then the queries' and the keys' segments.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments, Segments], torch.Tensor]
KernelBuilder = Callable[[TransformerConfig, int, int, AttentionKind], Kernel]  # With heads and key-value heads.


class LayerCache(Protocol):
    """Keeps one layer's keys and values, as the kernel gets them, for the tokens that are generated after them."""

    @property
    def is_filled(self) -> bool: ...

    def fill(self, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments) -> None: ...

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor: ...


class PackedAttention(torch.nn.Module):
    """Positions apply after the context ranks have traded tokens for heads, so they are never split."""

    cache: LayerCache | None = None  # Set while generating.

    @property
    def is_decoding(self) -> bool:
        return self.cache is not None and self.cache.is_filled

    def __init__(
        self, kind: AttentionKind, kernel: KernelBuilder, *, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.kind, self.eps, self.context_group = kind, config.layernorm_epsilon, pg_collection.cp
        heads, kv_heads = (
            count // pg_collection.tp.size() for count in (config.num_attention_heads, config.num_query_groups)
        )
        self.kernel = kernel(config, *exchanged_heads(heads, kv_heads, pg_collection.cp.size()), kind)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: SequenceContext,
        **__: Any,
    ) -> torch.Tensor:
        context, heads = packed_seq_params, query.shape[1]
        query, key, value = tokens_to_heads(query, key, value, self.context_group)
        segments = context.segments
        if self.kind.rotary and context.rotation:
            query, key = context.rotation(query), context.rotation(key)
        if self.kind.weightless_qk_norm:
            query, key = (rms_norm(each, None, self.eps) for each in (query, key))
        if isinstance(context, DecoderContext):
            if not self.kind.rotary and context.query_scale is not None:
                query = (query * context.query_scale).to(query.dtype)
            if self.kind.chunked and context.chunks:
                segments = context.chunks
        if self.cache and self.is_decoding:
            return heads_to_tokens(self.cache.attend(query, key, value), heads, self.context_group)
        key_segments = segments
        if self.kind.windowed and (windows := context.windows):
            segments, key_segments = windows.queries, windows.keys
            key, value = key.index_select(0, windows.key_index), value.index_select(0, windows.key_index)
            query = query.contiguous()  # Or it would keep the first copy of the keys and values.
        if self.cache:
            self.cache.fill(key, value, segments, key_segments)
        return heads_to_tokens(self.kernel(query, key, value, segments, key_segments), heads, self.context_group)


def torch_kernel(config: TransformerConfig, heads: int, kv_heads: int, kind: AttentionKind) -> Kernel:
    return functools.partial(attend, causal=kind.causal)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments, causal: bool
) -> torch.Tensor:
    flash = query.is_cuda and query.dtype != torch.float32 and query.shape[-1] % 8 == 0
    groups = query.shape[1] // key.shape[1]
    # CUDA's fp32 kernel takes no grouped heads, and SDPA would fall back to a dense matrix.
    if groups > 1 and query.is_cuda and not (flash and _VARLEN_TAKES_GROUPS):
        key, value, groups = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1), 1
    options: dict[str, Any] = {"enable_gqa": True} if groups > 1 else {}
    if flash:
        bounds = (queries.boundaries, keys.boundaries, max(queries.lengths), max(keys.lengths))
        # With no window at all, torch picks cuDNN, which plans anew for each mix of lengths.
        options["window_size"] = (-1, 0) if causal else (max(bounds[2:]),) * 2
        output: Any = varlen.varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), *bounds, **options)
        return output

    # Neighbours of one size, such as tiles, go through as a batch.
    runs = [
        (len(list(run)), *sizes) for sizes, run in itertools.groupby(zip(queries.lengths, keys.lengths, strict=True))
    ]
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    outputs = []
    for run, *parts in zip(runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True):
        q, k, v = (part.unflatten(0, (run[0], -1)).transpose(1, 2) for part in parts)
        if causal and not q.is_cuda and run[1] in WORTHWHILE_LENGTHS:
            attended = BlockedCausalAttention.apply(q, k, v)
        else:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal, **options)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return remade_by(torch.cat(outputs), lambda *parts: torch.cat(parts), *outputs) if len(outputs) > 1 else outputs[0]
