"""Attention over a packed sequence, as the `core_attention` of Megatron's SelfAttention. No mask is ever built."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention

from vlmkit.data.batch import Forks, Segments
from vlmkit.nn.cache import Cache, KeyStore, Reach
from vlmkit.nn.elementwise import RMSNorm, rms_norm
from vlmkit.nn.fusion import is_fusing
from vlmkit.nn.linear import remade_by
from vlmkit.nn.rotary import Rotation
from vlmkit.nn.rows import copied_rows
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.band import Band
from vlmkit.parallel.sequence import exchanged_heads, heads_to_tokens, tokens_to_heads
from vlmkit.specs.layers import Attention

# Takes query, key and value as [length, heads, size], then the queries' and the keys' segments.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments, Segments], torch.Tensor]
KernelBuilder = Callable[[TransformerConfig, int, int, Attention], Kernel]  # With heads and key-value heads.


@dataclass(frozen=True)
class Windows:
    """Attention in which each segment of queries has keys of its own, which may overlap those of others."""

    queries: Segments
    keys: Segments
    key_index: torch.Tensor  # [keys of all segments], into the key sequence


@dataclass(frozen=True)
class CrossView:
    """What the text sees of the images, in cross-attention layers."""

    windows: Windows | None  # None where the cache has the keys.
    attends: torch.Tensor  # [this rank's tokens, 1, 1]: whether the attention's output is kept.
    transforms: torch.Tensor  # The same, for the MLP's.


@dataclass(frozen=True)
class Sight:
    """How one kind of layer sees a row, in a decoder whose layers differ in that."""

    rotation: Rotation  # For this context rank's queries.
    band: Band


@dataclass(kw_only=True)
class SequenceContext(PackedSeqParams):
    """Megatron hands this to each attention and router. These fields cover the whole sequence, on every rank."""

    qkv_format: str = "thd"
    segments: Segments
    rotation: Rotation | None
    windows: Windows | None = None
    pool: dist.ProcessGroup | None = None  # A tower's context ranks for this pass, if they are not its usual ones.
    cache: Cache | None = None  # While generating.
    chunk: int | None = None  # The tokens in a chunk of attention.
    sights: dict[Attention, Sight] = field(default_factory=dict)
    forks: Forks | None = None
    fork_bands: dict[bool, Band] = field(default_factory=dict)  # For layers with no sight, by whether they are chunked.


@dataclass(kw_only=True)
class DecoderContext(SequenceContext):
    chunks: Segments | None
    query_scale: torch.Tensor | None  # [length, 1, 1], for layers without rotary
    image_rows: torch.Tensor  # Where image tokens lie in this rank's hidden states.
    routed_tokens: torch.Tensor  # The ids of the tokens that this rank routes.
    routed_row_ids: torch.Tensor
    row_tokens: torch.Tensor
    router_loss_scale: torch.Tensor | float
    cross: CrossView | None
    read_rows: torch.Tensor | None = None  # Of the last layer's output, the only rows that the loss reads.
    router_losses: dict[int, torch.Tensor] = field(default_factory=dict)  # By layer, so a recompute adds nothing.
    expert_tokens: dict[int, torch.Tensor] = field(default_factory=dict)  # The same. Of all the ranks that share a row.


class PackedAttention(torch.nn.Module):
    """Positions apply after the context ranks have traded tokens for heads, so they are never split."""

    def __init__(
        self, spec: Attention, kernel: KernelBuilder, *, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.spec, self.eps, self.context_group = spec, config.layernorm_epsilon, pg_collection.cp
        heads, kv_heads = (
            count // pg_collection.tp.size() for count in (config.num_attention_heads, config.num_query_groups)
        )
        self._kernel_for = functools.cache(lambda ranks: kernel(config, *exchanged_heads(heads, kv_heads, ranks), spec))
        self.kernel = self._kernel_for(pg_collection.cp.size())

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
        group = context.pool or self.context_group
        kernel = self._kernel_for(group.size()) if context.pool else self.kernel
        query, key, value = tokens_to_heads(query, key, value, group)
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
        store = KeyStore(context.cache, self.spec.key_owner or self, self._reach(context)) if context.cache else None
        if store and context.cache and context.cache.is_step:
            store.append(key, value)
            return heads_to_tokens(store.attend(query), heads, group)
        key_segments = segments
        if self.spec.windowed and (windows := context.windows):
            segments, key_segments = windows.queries, windows.keys
            key, value = copied_rows(key, windows.key_index), copied_rows(value, windows.key_index)
            query = query.contiguous()  # Or it would keep the first copy of the keys and values.
        if store:
            store.fill(key, value, segments, key_segments)
        band = sight.band if (sight := context.sights.get(self.spec)) else None
        if context.forks and not self.spec.windowed:
            key, value = copied_rows(key, context.forks.source), copied_rows(value, context.forks.source)
            band = band or context.fork_bands[self.spec.chunked]
        if band and not band.is_plain:
            return heads_to_tokens(_attend_in_band(query, key, value, band), heads, group)
        return heads_to_tokens(kernel(query, key, value, segments, key_segments), heads, group)

    def _reach(self, context: SequenceContext) -> Reach:
        return Reach(
            chunk=context.chunk if self.spec.chunked else None, window=self.spec.window, fixed=self.spec.windowed
        )


class FusingSelfAttention(SelfAttention):
    """Where kernels are fused, a QK norm reads its heads where the product left them, and rotates them too."""

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: SequenceContext, **options: Any) -> Any:
        context, core = packed_seq_params, self.core_attention
        rotation = context.rotation if core.spec.rotary and (context.pool or core.context_group).size() == 1 else None
        has_whole_groups = self.config.num_query_groups >= self.tp_group.size()
        if not (is_fusing() and rotation and isinstance(self.q_layernorm, RMSNorm) and has_whole_groups):
            return super().forward(hidden, packed_seq_params=context, **options)
        projected, groups = self.linear_qkv(hidden)[0], self.num_query_groups_per_partition
        heads = projected.view(len(projected), groups, -1, core.spec.head_dim)
        query, key, value = heads.split([heads.shape[2] - 2, 1, 1], dim=2)
        query, key = self.q_layernorm(query, rotation), self.k_layernorm(key, rotation)
        attended = core(query, key, value.squeeze(2), packed_seq_params=replace(context, rotation=None))
        return self.linear_proj(attended.reshape(len(projected), 1, -1))


def torch_kernel(config: TransformerConfig, heads: int, kv_heads: int, spec: Attention) -> Kernel:
    return functools.partial(attend, causal=spec.causal)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments, causal: bool
) -> torch.Tensor:
    outputs = accelerator_of(query.device).attention(query, key, value, queries, keys, causal)
    return remade_by(torch.cat(outputs), lambda *parts: torch.cat(parts), *outputs) if len(outputs) > 1 else outputs[0]


def _attend_in_band(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, band: Band) -> torch.Tensor:
    """By torch's kernels under either backend."""
    if not band.stretches:  # Other ranks still wait for every gradient.
        return query + key[:0].sum() + value[:0].sum()
    return accelerator_of(query.device).banded_attention(query, key, value, band)
