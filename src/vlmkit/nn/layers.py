"""Layer specs for Megatron's TransformerBlock, under either backend."""

import contextlib
import copy
import functools
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from vlmkit.nn.activations import activate, swiglu
from vlmkit.nn.attention import AttentionKind, PackedAttention
from vlmkit.nn.backend import Backend
from vlmkit.nn.linear import remaking
from vlmkit.nn.moe import RowBalancedRouter, ShardedMoELayer


class Layer(TransformerLayer):
    """A recomputed MLP starts from the norm's input, which is kept anyway."""

    def _run_mlp(self, hidden: torch.Tensor, *details: Any, **options: Any) -> tuple[torch.Tensor, None]:
        with remaking(hidden) if self.config.recompute_granularity == "selective" else contextlib.nullcontext():
            return super()._run_mlp(hidden, *details, **options)


class DeepStackLayer(Layer):
    """Adds the first level of image features in `context` to its output, and passes on the other levels.

    They travel as `context` because Megatron's recompute keeps the gradient of that argument.
    """

    def forward(self, hidden_states: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        hidden_states, levels = super().forward(hidden_states, **inputs)
        if levels is None:  # A micro-batch without images.
            return hidden_states, None
        hidden_states = hidden_states.index_add(0, inputs["packed_seq_params"].image_rows, levels[:, :1])
        return hidden_states, levels[:, 1:] if levels.shape[1] > 1 else None


class LastLayer(Layer):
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
        inner = swiglu(inner) if self.config.gated_linear_unit else activate(self.activation_func, inner)
        return _with_bias(*self.linear_fc2(inner)), None


class SharedExpert(SharedExpertMLP, WholeMLP):
    """Megatron's, with its gate around our forward pass."""


def _with_bias(output: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return output if bias is None else output + bias


def layer_spec(
    backend: Backend, kind: AttentionKind, *, qk_norm: bool = False, moe: bool = False, layer: type = Layer
) -> ModuleSpec:
    fused = backend.norm_and_column_linear
    attention = SelfAttentionSubmodules(
        linear_qkv=fused or backend.column_linear,
        core_attention=functools.partial(PackedAttention, kind, backend.attention_kernel),
        linear_proj=backend.row_linear,
        q_layernorm=backend.norm if qk_norm else None,
        k_layernorm=backend.norm if qk_norm else None,
    )
    if moe:
        shared = functools.partial(SharedExpert, submodules=MLPSubmodules(backend.column_linear, backend.row_linear))
        mlp = functools.partial(ShardedMoELayer, submodules=MoESubmodules(backend.experts, shared, RowBalancedRouter))
    else:
        linears = MLPSubmodules(fused or backend.column_linear, backend.row_linear)
        mlp = functools.partial(WholeMLP.as_mlp_submodule, submodules=linears)
    # Checkpoints name a norm as Transformer Engine does, which fuses it with the next linear except before a router.
    keys = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    if not moe:
        keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    submodules = TransformerLayerSubmodules(
        input_layernorm=IdentityOp if fused else backend.norm,
        self_attention=ModuleSpec(SelfAttention, submodules=attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=IdentityOp if fused and not moe else backend.norm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map=keys,
    )
    return ModuleSpec(layer, submodules=submodules)


def block_input(hidden: torch.Tensor, block: TransformerBlock) -> torch.Tensor:
    """Megatron's recompute gives a block no gradients unless its input needs one, as after a frozen embedding."""
    if block.config.recompute_granularity and torch.is_grad_enabled() and not hidden.requires_grad and trains(block):
        return hidden.detach().requires_grad_()
    return hidden


def trains(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class GeluMLP(WholeMLP):
    """Two linears with an exact GELU between, split like the tower that feeds it."""

    def __init__(
        self, tower: TransformerConfig, backend: Backend, groups: Any, widths: tuple[int, int, int], bias: bool
    ) -> None:
        config = copy.copy(tower)
        inputs, config.ffn_hidden_size, config.hidden_size = widths
        config.activation_func, config.add_bias_linear = torch.nn.functional.gelu, bias
        linears = MLPSubmodules(backend.column_linear, backend.row_linear)
        super().__init__(
            config, linears, input_size=inputs, ffn_hidden_size=widths[1], tp_group=groups.tp, pg_collection=groups
        )

    def rows(self, inputs: torch.Tensor) -> torch.Tensor:
        """[rows, inputs] to [rows, outputs]."""
        return self(inputs.unsqueeze(1))[0].squeeze(1)
