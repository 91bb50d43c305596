"""Our changes to Megatron's layer and MLP, and a layer that attends to images, under either backend."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer

from vlmkit.nn.attention import DecoderContext, PackedAttention
from vlmkit.nn.backend import Backend, BuildOptions
from vlmkit.nn.elementwise import RMSNorm, activate, activate_gated, sigmoid_gated
from vlmkit.nn.linear import remaking
from vlmkit.parallel.groups import sum_whole_parameters, tag
from vlmkit.specs.layers import Attention


class RemakingLayer(TransformerLayer):
    """A recomputed MLP starts from the norm's input, which is kept anyway."""

    def _run_mlp(self, hidden: torch.Tensor, *details: Any, **options: Any) -> tuple[torch.Tensor, None]:
        with remaking(hidden) if self.config.recompute_granularity == "selective" else contextlib.nullcontext():
            return super()._run_mlp(hidden, *details, **options)


class PlainLayer(RemakingLayer):
    """Keeps Megatron's forward pass, which can take the residual from a norm."""

    def __init__(self, *details: Any, **options: Any) -> None:
        super().__init__(*details, **options)
        for name in ("input_layernorm", "pre_mlp_layernorm"):
            if isinstance(norm := getattr(self, name), RMSNorm):
                norm.returns_residual = True
                setattr(self, f"_{name}_returns_residual", True)


class DeepStackLayer(PlainLayer):
    """Adds the first level of image features in `context` to its output, and passes on the other levels.

    They travel as `context` because Megatron's recompute keeps the gradient of that argument.
    """

    def forward(self, hidden_states: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        hidden_states, levels = super().forward(hidden_states, **inputs)
        if levels is None:  # A micro-batch without images.
            return hidden_states, None
        hidden_states = hidden_states.index_add(0, inputs["packed_seq_params"].image_rows, levels[:, :1])
        return hidden_states, levels[:, 1:] if levels.shape[1] > 1 else None


class LastLayer(PlainLayer):
    """Its MLP passes over the rows that the loss does not read."""

    def _run_mlp(self, hidden: torch.Tensor, *details: Any, **options: Any) -> tuple[torch.Tensor, None]:
        rows = options["packed_seq_params"].read_rows
        if rows is None:
            return super()._run_mlp(hidden, *details, **options)
        output, _ = super()._run_mlp(hidden.index_select(0, rows), *details, **options)
        return torch.zeros_like(hidden).index_add_(0, rows, output), None


class WholeMLP(MLP):
    """Adds its own last bias. Megatron's returns that parameter, which sends a recomputed backward pass in circles."""

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        inner = _with_bias(*self.linear_fc1(hidden_states))
        inner = (activate_gated if self.config.gated_linear_unit else activate)(self.activation_func, inner)
        return _with_bias(*self.linear_fc2(inner)), None


class SharedExpert(SharedExpertMLP, WholeMLP):
    """Megatron's, with its gate around our forward pass."""


def _with_bias(output: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return output if bias is None else output + bias


class GatedResidual(torch.nn.Module):
    """Stands where Megatron's layer has its bias-dropout-add."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate = torch.nn.Parameter(torch.empty(1, dtype=dtype))

    def forward(self, training: bool, fused: bool) -> Callable[..., torch.Tensor]:
        def add(output_and_bias: tuple[torch.Tensor, Any], residual: torch.Tensor, dropout: float) -> torch.Tensor:
            output, bias = output_and_bias
            return residual + self.gate.tanh() * (output if bias is None else output + bias)

        return add


def block_input(hidden: torch.Tensor, block: TransformerBlock) -> torch.Tensor:
    """Megatron's recompute gives a block no gradients unless its input needs one, as after a frozen embedding."""
    if block.config.recompute_granularity and torch.is_grad_enabled() and not hidden.requires_grad and trains(block):
        return hidden.detach().requires_grad_()
    return hidden


def trains(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class GeluMLP(WholeMLP):
    """Two linears with an exact GELU between, split like the tower that feeds it."""

    def __init__(self, tower: TransformerConfig, options: BuildOptions, widths: tuple[int, ...], bias: bool) -> None:
        """`widths` is of the input, the inner layer and the output."""
        config, backend, groups = copy.copy(tower), options.backend, options.grid.tower
        inputs, config.ffn_hidden_size, config.hidden_size = widths
        config.activation_func, config.add_bias_linear = torch.nn.functional.gelu, bias
        linears = MLPSubmodules(backend.column_linear, backend.row_linear)
        super().__init__(
            config, linears, input_size=inputs, ffn_hidden_size=widths[1], tp_group=groups.tp, pg_collection=groups
        )

    def rows(self, inputs: torch.Tensor) -> torch.Tensor:
        """[rows, inputs] to [rows, outputs]."""
        return self(inputs.unsqueeze(1))[0].squeeze(1)


class GatedAttention(SelfAttention):
    """Each gate lies beside its query, as published, where Megatron has a group's gates after its queries."""

    def get_query_key_value_tensors(self, hidden: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        size, groups = self.hidden_size_per_attention_head, self.num_query_groups_per_partition
        by_group = self.linear_qkv(hidden)[0].unflatten(2, (groups, -1))
        gated, key, value = by_group.split([by_group.shape[3] - 2 * size, size, size], dim=3)
        query, gate = gated.unflatten(3, (-1, 2, size)).unbind(4)
        return self.q_layernorm(query.flatten(2, 3)), self.k_layernorm(key), value, gate.squeeze(1)

    def _apply_output_gate(self, attended: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return sigmoid_gated(attended.reshape(gate.shape), gate).view_as(attended)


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
        view, cache = packed_seq_params.cross, packed_seq_params.cache
        has_stored_keys = cache and cache.is_step and self.cross_attention.core_attention in cache
        if view is None or (context is None and not has_stored_keys):
            return hidden, None
        attended = self.cross_attention(self.pre_cross_attn_layernorm(hidden), context, packed_seq_params)
        hidden = hidden + attended * (self.attention_gate.tanh() * view.attends)
        transformed = self._run_mlp(self.pre_mlp_layernorm(hidden), hidden, None, None)[0]
        return hidden + transformed * (self.mlp_gate.tanh() * view.transforms), context
