"""The `te` backend: Megatron-Core's Transformer Engine layers."""

import copy
import functools
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from transformer_engine.pytorch.attention.dot_product_attention.utils import AttentionParams, get_attention_backend

from vlmkit.data.batch import Segments
from vlmkit.nn.attention import Kernel, torch_kernel
from vlmkit.specs.layers import Attention

_SAMPLES, _LENGTH = 4, 2048  # Of the row that Transformer Engine is asked about.


@functools.cache
def packed_kernel_name(dtype: torch.dtype, heads: int, kv_heads: int, head_size: int, causal: bool) -> str | None:
    """Return the kernel that Transformer Engine has for packed rows on this GPU, if it has one."""
    facts = {
        "qkv_dtype": dtype,
        "qkv_layout": "thd_thd_thd",
        "batch_size": _SAMPLES,
        "num_heads": heads,
        "num_gqa_groups": kv_heads,
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), _LENGTH),
        **dict.fromkeys(("num_tokens_q", "num_tokens_kv"), _SAMPLES * _LENGTH),
        **dict.fromkeys(("head_dim_qk", "head_dim_v"), head_size),
        "attn_mask_type": "padding_causal" if causal else "padding",
        "bottom_right_diagonal": False,
        "core_attention_bias_requires_grad": False,
    }
    known = {name: value for name, value in facts.items() if hasattr(AttentionParams, name)}  # An older one asks less.
    flash, flash_version, fused, *_ = get_attention_backend(AttentionParams(**known))
    return f"flash-attn {flash_version}" if flash else "cuDNN" if fused else None


def packed_kernel(config: TransformerConfig, heads: int, kv_heads: int, spec: Attention) -> Kernel:
    """Where it has none, Transformer Engine would pad each sample to the longest, and keep the whole score matrix."""
    has_one = packed_kernel_name(config.params_dtype, heads, kv_heads, spec.head_dim, spec.causal)
    return (FusedAttention if has_one else torch_kernel)(config, heads, kv_heads, spec)


class FusedAttention(torch.nn.Module):
    """Transformer Engine sees this rank's heads over the whole sequence, as if there were no parallelism."""

    def __init__(self, config: TransformerConfig, heads: int, kv_heads: int, spec: Attention) -> None:
        super().__init__()
        alone = copy.copy(config)
        groups = ProcessGroupCollection.use_mpu_process_groups(required_pgs=["tp"])
        # It divides the head counts by the size of the group that it is given.
        alone.tensor_model_parallel_size = groups.tp.size()
        alone.num_attention_heads, alone.num_query_groups = heads * groups.tp.size(), kv_heads * groups.tp.size()
        alone.context_parallel_size, alone.sequence_parallel = 1, False
        self.mask = AttnMaskType.padding_causal if spec.causal else AttnMaskType.padding
        keys_from = "cross" if spec.windowed else "self"
        self.attention = te.TEDotProductAttention(alone, 1, self.mask, keys_from, pg_collection=groups)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments
    ) -> torch.Tensor:
        packing = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=queries.boundaries,
            cu_seqlens_kv=keys.boundaries,
            max_seqlen_q=max(queries.lengths),
            max_seqlen_kv=max(keys.lengths),
            pad_between_seqs=False,
        )
        inputs = (each.contiguous() for each in (query, key, value))
        return self.attention(*inputs, None, self.mask, packed_seq_params=packing).view(query.shape)


def te_modules() -> dict[str, Any]:
    grouped = GroupedMLPSubmodules(
        linear_fc1=te.TEColumnParallelGroupedLinear, linear_fc2=te.TERowParallelGroupedLinear
    )
    return {
        "norm": te.TENorm,
        "column_linear": te.TEColumnParallelLinear,
        "row_linear": te.TERowParallelLinear,
        "norm_and_column_linear": te.TELayerNormColumnParallelLinear,
        "attention_kernel": packed_kernel,
        "experts": functools.partial(TEGroupedMLP, submodules=grouped),
    }
