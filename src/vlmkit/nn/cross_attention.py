"""A decoder layer that attends to image features, behind tanh gates."""

from typing import Any

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.nn.attention import DecoderContext, PackedAttention
from vlmkit.nn.backend import Backend
from vlmkit.nn.layers import RemakingLayer
from vlmkit.parallel.replicas import sum_whole_parameters, tag
from vlmkit.specs.layers import Attention


class GroupedCrossAttention(MegatronModule):
    """Megatron's CrossAttention has neither grouped queries nor QK norms."""

    def __init__(
        self, spec: Attention, backend: Backend, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.tp_group = pg_collection.tp
        hidden, size = config.hidden_size, config.kv_channels
        queries, keys = config.num_attention_heads * size, config.num_query_groups * size
        linear = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
        linear |= {"is_expert": False, "tp_group": self.tp_group}
        with_norm = backend.norm_and_column_linear or backend.column_linear
        self.linear_q = with_norm(hidden, queries, gather_output=False, **linear)
        self.linear_kv = backend.column_linear(hidden, 2 * keys, gather_output=False, **linear)
        self.q_layernorm = backend.norm(config=config, hidden_size=size, eps=config.layernorm_epsilon)
        self.k_layernorm = backend.norm(config=config, hidden_size=size, eps=config.layernorm_epsilon)
        for norm in (self.q_layernorm, self.k_layernorm):  # Each tensor rank applies them to other heads.
            sum_whole_parameters(norm)
        self.core_attention = PackedAttention(
            spec, backend.attention_kernel, config=config, pg_collection=pg_collection
        )
        self.linear_proj = backend.row_linear(queries, hidden, input_is_parallel=True, **linear)

    def forward(self, hidden: torch.Tensor, features: torch.Tensor | None, context: DecoderContext) -> torch.Tensor:
        size = self.config.kv_channels
        query = self.linear_q(hidden)[0].squeeze(1).unflatten(1, (-1, size))
        key = value = query  # Stand-ins while generating, when the cache holds those of the images.
        if features is not None:
            key, value = self.linear_kv(features)[0].squeeze(1).unflatten(1, (-1, 2, size)).unbind(2)
        attended = self.core_attention(self.q_layernorm(query), self.k_layernorm(key), value, packed_seq_params=context)
        return self.linear_proj(attended.reshape(len(query), 1, -1))[0]


class CrossAttentionLayer(RemakingLayer):
    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.attention_gate = torch.nn.Parameter(torch.empty(1, dtype=config.params_dtype))
        self.mlp_gate = torch.nn.Parameter(torch.empty(1, dtype=config.params_dtype))
        for gate in (self.attention_gate, self.mlp_gate):
            tag(gate, sequence_parallel=config.sequence_parallel)

    def forward(
        self, hidden: torch.Tensor, *, context: torch.Tensor | None, packed_seq_params: DecoderContext, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`context` is the image features. A micro-batch that has none skips the layer."""
        view = packed_seq_params.cross
        if view is None or (context is None and not self.cross_attention.core_attention.is_decoding):
            return hidden, None
        attended = self.cross_attention(self.pre_cross_attn_layernorm(hidden), context, packed_seq_params)
        hidden = hidden + attended * (self.attention_gate.tanh() * view.attends)
        transformed = self._run_mlp(self.pre_mlp_layernorm(hidden), hidden, None, None)[0]
        return hidden + transformed * (self.mlp_gate.tanh() * view.transforms), context
