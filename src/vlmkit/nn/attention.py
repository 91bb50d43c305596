"""Attention over a packed sequence, as the `core_attention` of Megatron's SelfAttention. No mask is ever built."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from megatron.core.transformer import TransformerConfig

from vlmkit.data.batch import Segments
from vlmkit.nn.context import DecoderContext, SequenceContext
from vlmkit.nn.elementwise import rms_norm
from vlmkit.nn.linear import remade_by
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.sequence import exchanged_heads, heads_to_tokens, tokens_to_heads
from vlmkit.specs.attention import Attention

# Takes query, key and value as [length, heads, size], then the queries' and the keys' segments.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments, Segments], torch.Tensor]
KernelBuilder = Callable[[TransformerConfig, int, int, Attention], Kernel]  # With heads and key-value heads.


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
        self, spec: Attention, kernel: KernelBuilder, *, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.spec, self.eps, self.context_group = spec, config.layernorm_epsilon, pg_collection.cp
        heads, kv_heads = (
            count // pg_collection.tp.size() for count in (config.num_attention_heads, config.num_query_groups)
        )
        self.kernel = kernel(config, *exchanged_heads(heads, kv_heads, pg_collection.cp.size()), spec)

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
        if self.spec.rotary and context.rotation:
            query, key = context.rotation(query), context.rotation(key)
        if self.spec.rotary and self.spec.qk_norm == "weightless":
            query, key = (rms_norm(each, None, self.eps) for each in (query, key))
        if isinstance(context, DecoderContext):
            if not self.spec.rotary and context.query_scale is not None:
                query = (query * context.query_scale).to(query.dtype)
            if self.spec.chunked and context.chunks:
                segments = context.chunks
        if self.cache and self.is_decoding:
            return heads_to_tokens(self.cache.attend(query, key, value), heads, self.context_group)
        key_segments = segments
        if self.spec.windowed and (windows := context.windows):
            segments, key_segments = windows.queries, windows.keys
            key, value = key.index_select(0, windows.key_index), value.index_select(0, windows.key_index)
            query = query.contiguous()  # Or it would keep the first copy of the keys and values.
        if self.cache:
            self.cache.fill(key, value, segments, key_segments)
        return heads_to_tokens(self.kernel(query, key, value, segments, key_segments), heads, self.context_group)


def torch_kernel(config: TransformerConfig, heads: int, kv_heads: int, spec: Attention) -> Kernel:
    return functools.partial(attend, causal=spec.causal)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments, causal: bool
) -> torch.Tensor:
    outputs = accelerator_of(query.device).attention(query, key, value, queries, keys, causal)
    return remade_by(torch.cat(outputs), lambda *parts: torch.cat(parts), *outputs) if len(outputs) > 1 else outputs[0]
