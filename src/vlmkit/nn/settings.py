"""A stack's specs and the layout, as Megatron's TransformerConfig."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.builders import stack_settings
from vlmkit.specs.decoder import Decoder
from vlmkit.specs.stack import Stack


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
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # So that Megatron adds gradients up and scales nothing.
        **settings,
    )
