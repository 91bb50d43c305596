"""One builder for each kind of spec, which says what Megatron is to make of it, and each stack's config."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from vlmkit.base.errors import InputError
from vlmkit.nn import layers, sandwich
from vlmkit.nn.attention import FusingSelfAttention, PackedAttention
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.delta_net import GatedDeltaNet
from vlmkit.nn.elementwise import gelu_tanh, quick_gelu
from vlmkit.nn.moe import RowBalancedRouter, ShardedMoELayer
from vlmkit.specs.delta_net import DeltaNet
from vlmkit.specs.layers import Activation, Attention, CrossAttention, Experts, Mlp, Sublayer
from vlmkit.specs.sandwich import ClippedMlp, ExpertsBesideMlp, NormedAttention, SandwichLayer
from vlmkit.specs.stack import Decoder, Layer, Stack

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": gelu_tanh,
    "quick_gelu": quick_gelu,
}


class Built(NamedTuple):
    submodules: dict[str, Any]  # Fields of Megatron's TransformerLayerSubmodules.
    settings: dict[str, Any]  # Fields of its TransformerConfig, which a stack's layers share.
    # The field of its norm, and the linear that Transformer Engine fuses that with. Checkpoints name a norm after it.
    fused_norm: tuple[str, str] | None = None


@functools.singledispatch
def build(sublayer: Sublayer, options: BuildOptions) -> Built:
    raise InputError(f"{type(sublayer).__name__} has no builder; add one with vlmkit.nn.builders.build.register")


@build.register
def _attention(spec: Attention, options: BuildOptions) -> Built:
    backend, qk_norm = options.backend, spec.qk_norm == "learned"
    parts = SelfAttentionSubmodules(
        linear_qkv=backend.norm_and_column_linear or backend.column_linear,
        core_attention=functools.partial(PackedAttention, spec, backend.attention_kernel),
        linear_proj=backend.row_linear,
        q_layernorm=backend.norm if qk_norm else None,
        k_layernorm=backend.norm if qk_norm else None,
    )
    module = ModuleSpec(layers.GatedAttention if spec.gated else FusingSelfAttention, submodules=parts)
    settings = _heads(spec) | {"qk_layernorm": qk_norm, "attention_output_gate": spec.gated}
    return Built({"self_attention": module}, settings, ("input_layernorm", "self_attention.linear_qkv"))


@build.register
def _cross_attention(spec: CrossAttention, options: BuildOptions) -> Built:
    module = ModuleSpec(layers.GroupedCrossAttention, params={"spec": spec, "backend": options.backend})
    return Built({"cross_attention": module}, _heads(spec), ("pre_cross_attn_layernorm", "cross_attention.linear_q"))


@build.register
def _delta_net(spec: DeltaNet, options: BuildOptions) -> Built:
    module = ModuleSpec(GatedDeltaNet, params={"spec": spec, "backend": options.backend})
    return Built({"self_attention": module}, {}, ("input_layernorm", "self_attention.in_proj"))


@build.register
def _normed_attention(spec: NormedAttention, options: BuildOptions) -> Built:
    """The module takes its heads from the spec, so a stack's layers may differ in them."""
    module = ModuleSpec(sandwich.NormedSelfAttention, params={"spec": spec, "options": options})
    settings = {"num_attention_heads": spec.heads, "add_bias_linear": False}
    if spec.clipped:  # The bounds lie between the norm and the linears.
        return Built({"input_layernorm": options.backend.norm, "self_attention": module}, settings)
    return Built({"self_attention": module}, settings, ("input_layernorm", "self_attention.linear_qkv"))


def _heads(spec: Attention) -> dict[str, Any]:
    heads = {"num_attention_heads": spec.heads, "num_query_groups": spec.kv_heads, "kv_channels": spec.head_dim}
    return heads | {"add_bias_linear": spec.bias}


@build.register
def _mlp(spec: Mlp, options: BuildOptions) -> Built:
    backend = options.backend
    linears = MLPSubmodules(backend.norm_and_column_linear or backend.column_linear, backend.row_linear)

    def module(config: TransformerConfig, **details: Any) -> layers.WholeMLP:
        own = copy.copy(config)  # The stack's has one switch for the biases of attention and MLP, and one width.
        own.ffn_hidden_size, own.add_bias_linear = spec.ffn, spec.bias
        own.activation_func, own.gated_linear_unit = _ACTIVATIONS[spec.activation], spec.gated
        return layers.WholeMLP.as_mlp_submodule(linears, own, **details)

    return Built({"mlp": module}, {}, ("pre_mlp_layernorm", "mlp.linear_fc1"))


@build.register
def _clipped_mlp(spec: ClippedMlp, options: BuildOptions) -> Built:
    module = functools.partial(sandwich.ClippedMLP, spec.ffn, _ACTIVATIONS[spec.activation], options)
    return Built({"pre_mlp_layernorm": options.backend.norm, "mlp": module}, {})


@build.register
def _experts(spec: Experts, options: BuildOptions) -> Built:
    backend = options.backend
    shared = functools.partial(layers.SharedExpert, submodules=MLPSubmodules(backend.column_linear, backend.row_linear))
    module = functools.partial(ShardedMoELayer, submodules=MoESubmodules(backend.experts, shared, RowBalancedRouter))
    settings = {
        "activation_func": _ACTIVATIONS[spec.activation],
        "gated_linear_unit": True,
        "num_moe_experts": spec.count,
        "moe_router_topk": spec.top_k,
        "moe_ffn_hidden_size": spec.ffn,
        "moe_router_score_function": spec.score,
        "moe_router_pre_softmax": spec.top_k == 1,  # Only to pass Megatron's check; our router ignores it.
        "moe_router_dtype": "fp32",
        "moe_apply_probs_on_input": spec.scale_input,
        "moe_shared_expert_intermediate_size": spec.shared_ffn,
        "moe_shared_expert_gate": spec.shared_gate,
        "moe_aux_loss_coeff": spec.router_loss if options.router_loss is None else options.router_loss,
        "moe_expert_capacity_factor": options.capacity_factor,
        "moe_pad_expert_input_to_capacity": options.pad_to_capacity,
        "moe_grouped_gemm": True,
        "expert_model_parallel_size": options.grid.layout.ep,
    }
    return Built({"pre_mlp_layernorm": backend.norm, "mlp": module}, settings)


@build.register
def _experts_beside_mlp(spec: ExpertsBesideMlp, options: BuildOptions) -> Built:
    plain = _experts(spec, options)
    parts = dataclasses.replace(plain.submodules["mlp"].keywords["submodules"], router=sandwich.ScaledRouter)
    return Built({"mlp": functools.partial(sandwich.NormedMoELayer, options, submodules=parts)}, plain.settings)


def layer_module(
    layer: Layer, options: BuildOptions, module: type[layers.RemakingLayer] = layers.PlainLayer
) -> ModuleSpec:
    gated = ModuleSpec(layers.GatedResidual, params={"dtype": options.dtype})
    residual = gated if layer.gates else get_bias_dropout_add
    submodules, keys = {"self_attn_bda": residual, "mlp_bda": residual}, {}
    for built in (build(layer.mixer, options), build(layer.mlp, options)):
        submodules |= built.submodules
        if built.fused_norm:
            norm, linear = built.fused_norm
            keys[f"{norm}."] = f"{linear}.layer_norm_"
            if not options.backend.norm_and_column_linear:
                submodules[norm] = options.backend.norm
    parts = TransformerLayerSubmodules(**submodules, sharded_state_dict_keys_map=keys)
    if isinstance(layer, SandwichLayer):
        gating = layer.inputs and _ACTIVATIONS[layer.inputs.activation]
        own = {"spec": layer, "options": options, "gating": gating, "skips": module is layers.LastLayer}
        return ModuleSpec(sandwich.SandwichedLayer, own, parts)
    return ModuleSpec(layers.CrossAttentionLayer if layer.reads_images else module, submodules=parts)


def stack_settings(stack: Stack, options: BuildOptions) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for sublayer in stack.sublayers:
        for name, value in build(sublayer, options).settings.items():
            if settings.setdefault(name, value) != value:
                raise InputError(f"layers that differ in Megatron's {name} are not implemented; make them alike")
    return settings


def _shared(stack: Stack, options: BuildOptions) -> dict[str, Any]:
    settings = stack_settings(stack, options)
    if options.recompute == "selective":
        # The MLPs hold most activations; with flash attention, recomputing attention would save next to nothing.
        modules = ["mlp", "moe"] if "num_moe_experts" in settings else ["mlp"]
        settings |= {"recompute_granularity": "selective", "recompute_modules": modules}
    elif options.recompute == "full":
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return settings | {
        "num_layers": stack.layers,
        "hidden_size": stack.hidden,
        "normalization": stack.norm.kind,
        "layernorm_epsilon": stack.norm.eps,
        "layernorm_zero_centered_gamma": stack.norm.zero_centered,
        "params_dtype": options.dtype,
        "pipeline_dtype": options.dtype,
        "bf16": options.dtype == torch.bfloat16,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "perform_initialization": False,  # vlmkit.weights fills them, with the same values under every layout.
        "use_cpu_initialization": options.grid.device.type != "cuda",
        "transformer_impl": "transformer_engine" if options.backend.name == "te" else "local",
        "hetereogenous_dist_checkpoint": True,  # One key per layer.
    }


def tower_config(tower: Stack, options: BuildOptions) -> TransformerConfig:
    tp = options.grid.layout.encoder_tp
    return TransformerConfig(tensor_model_parallel_size=tp, sequence_parallel=tp > 1, **_shared(tower, options))


def decoder_config(decoder: Decoder, options: BuildOptions) -> TransformerConfig:
    layout, settings = options.grid.layout, _shared(decoder, options)
    if layout.stages > 1:
        stages = [["decoder"] * layers for layers in layout.stage_layers]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings["pipeline_model_parallel_layout"] = stages
    if options.fp8:  # Scales come from each tensor as it passes, so there is no state to save.
        settings |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
    if decoder.experts:
        settings["moe_layer_freq"] = [int(number in decoder.expert_layers) for number in range(decoder.layers)]
    return TransformerConfig(
        tensor_model_parallel_size=layout.tp,
        expert_tensor_parallel_size=layout.etp,
        sequence_parallel=layout.sp,
        context_parallel_size=layout.cp,
        pipeline_model_parallel_size=layout.stages,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        variable_seq_lengths=True,
        batch_p2p_comm=False,
        overlap_p2p_comm=options.overlap and layout.vpp > 1,  # Only the interleaved schedule has it.
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # So that Megatron adds gradients up and scales nothing.
        **settings,
    )
