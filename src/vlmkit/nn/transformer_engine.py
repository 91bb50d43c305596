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

from vlmkit.data.batch import Segments
from vlmkit.specs.layers import Attention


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
        "attention_kernel": FusedAttention,
        "experts": functools.partial(TEGroupedMLP, submodules=grouped),
    }
