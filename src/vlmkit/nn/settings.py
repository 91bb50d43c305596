"""Our shapes and layout, as Megatron's TransformerConfig."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from vlmkit.nn.backend import Backend
from vlmkit.parallel.groups import Grid
from vlmkit.specs.shapes import DecoderShape, TowerShape


@dataclass(frozen=True)
class BuildOptions:
    """How a model is built, as against what it is."""

    grid: Grid
    backend: Backend
    dtype: torch.dtype
    fp8: bool = False
    recompute: str = "none"
    router_loss: float | None = None  # None takes the architecture's.
    capacity_factor: float | None = None
    pad_to_capacity: bool = False


def _shared(options: BuildOptions, has_experts: bool = False) -> dict[str, Any]:
    recompute: dict[str, dict[str, Any]] = {
        "none": {},
        # The MLPs hold most activations; with flash attention, recomputing attention would save next to nothing.
        "selective": {"recompute_granularity": "selective", "recompute_modules": ["mlp", "moe"][: 1 + has_experts]},
        "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    }
    return recompute[options.recompute] | {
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


def tower_config(tower: TowerShape, options: BuildOptions) -> TransformerConfig:
    tp = options.grid.layout.encoder_tp
    return TransformerConfig(
        num_layers=tower.layers,
        hidden_size=tower.hidden,
        num_attention_heads=tower.heads,
        ffn_hidden_size=tower.ffn,
        layernorm_epsilon=tower.eps,
        activation_func=functools.partial(F.gelu, approximate="tanh") if tower.tanh_gelu else F.gelu,
        add_bias_linear=tower.attention_bias,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        **_shared(options),
    )


def decoder_config(decoder: DecoderShape, options: BuildOptions) -> TransformerConfig:
    layout = options.grid.layout
    settings = _shared(options, has_experts=decoder.experts is not None)
    if layout.stages > 1:
        stages = [["decoder"] * layers for layers in layout.stage_layers]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings["pipeline_model_parallel_layout"] = stages
    if options.fp8:  # Scales come from each tensor as it passes, so there is no state to save.
        settings |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
    if experts := decoder.experts:
        settings |= {
            "num_moe_experts": experts.count,
            "moe_router_topk": experts.top_k,
            "moe_ffn_hidden_size": experts.ffn,
            "moe_layer_freq": [int(decoder.is_moe(layer)) for layer in range(decoder.layers)],
            "moe_router_score_function": experts.score,
            "moe_router_pre_softmax": experts.top_k == 1,  # Only to pass Megatron's check; our router ignores it.
            "moe_router_dtype": "fp32",
            "moe_apply_probs_on_input": experts.scale_input,
            "moe_shared_expert_intermediate_size": experts.shared_ffn,
            "moe_shared_expert_gate": experts.shared_gate,
            "moe_aux_loss_coeff": experts.router_loss if options.router_loss is None else options.router_loss,
            "moe_expert_capacity_factor": options.capacity_factor,
            "moe_pad_expert_input_to_capacity": options.pad_to_capacity,
            "moe_grouped_gemm": True,
            "expert_model_parallel_size": layout.ep,
        }
    return TransformerConfig(
        num_layers=decoder.layers,
        hidden_size=decoder.hidden,
        num_attention_heads=decoder.heads,
        num_query_groups=decoder.kv_heads,
        kv_channels=decoder.head_dim,
        ffn_hidden_size=decoder.ffn,
        layernorm_epsilon=decoder.eps,
        normalization="RMSNorm",
        qk_layernorm=decoder.qk_norm == "learned",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        tensor_model_parallel_size=layout.tp,
        expert_tensor_parallel_size=layout.etp,
        sequence_parallel=layout.sp,
        context_parallel_size=layout.cp,
        pipeline_model_parallel_size=layout.stages,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        variable_seq_lengths=True,
        batch_p2p_comm=False,
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # So that Megatron adds gradients up and scales nothing.
        **settings,
    )
