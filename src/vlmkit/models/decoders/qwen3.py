"""Qwen3's decoder: Llama's with learned QK norms, dense or with experts."""

from dataclasses import replace

from vlmkit.models.decoders.llama import read_decoder
from vlmkit.models.settings import Settings, attention_heads, head_size, rotary_settings
from vlmkit.specs.attention import Attention
from vlmkit.specs.decoder import Decoder, DecoderNames
from vlmkit.specs.mlp import Experts, Mlp, gated_names
from vlmkit.specs.stack import Layer


def qwen3_width(text: Settings, moe: bool) -> int:
    return text.size("hidden_size", 2048 if moe else 4096)


def read_qwen3(text: Settings, names: DecoderNames, tied: bool, moe: bool = False, theta: float = 1e4) -> Decoder:
    """`theta` is the rotary's base where the config has none. With `moe`, the other defaults are Qwen3-VL's."""
    text.require(hidden_act="silu", attention_bias=False, attention_dropout=0.0)
    layers, hidden = text.size("num_hidden_layers", 24 if moe else 32), qwen3_width(text, moe)
    heads, kv_heads = attention_heads(text, heads=16 if moe else 32, kv_heads=16 if moe else 32)
    attention = Attention(heads, kv_heads, head_size(text, hidden // heads if moe else 128), qk_norm="learned")
    dense = Mlp(text.size("intermediate_size", 5632 if moe else 22016), "silu", gated=True, names=gated_names("mlp"))
    experts = _read_experts(text, layers) if moe else {}
    stack = (Layer(attention, experts.get(number, dense)) for number in range(layers))
    return replace(read_decoder(text, names, stack, hidden, vocab=151936, eps=1e-6, theta=theta), tied=tied)


def read_qwen3_vl(text: Settings, names: DecoderNames, tied: bool, moe: bool, deepstack_levels: int) -> Decoder:
    """With a rotary over time, height and width."""
    decoder, (rotary, _) = read_qwen3(text, names, tied, moe, theta=5e5), rotary_settings(text, default_theta=5e5)
    sections, half = rotary.whole_numbers("mrope_section", [24, 20, 20]), decoder.head_dim // 2
    if len(sections) != 3 or sum(sections) != half:
        rotary.refuse("mrope_section", f"must be three numbers that add up to half the head size, {half}")
    return replace(decoder, rotary=replace(decoder.rotary, sections=tuple(sections)), deepstack_levels=deepstack_levels)


def _read_experts(text: Settings, layers: int) -> dict[int, Experts]:
    """By layer."""
    step, dense = text.size("decoder_sparse_step", 1), text.whole_numbers("mlp_only_layers", [])
    count, top_k = text.size(text.spelling("num_experts", "num_local_experts"), 60), text.size("num_experts_per_tok", 4)
    if top_k > count:
        text.refuse("num_experts_per_tok", f"is more than the {count} experts")
    # Not in transformers' Qwen3-VL: the gated shared expert of Qwen's other MoE models, under the same names.
    shared = "shared_expert_intermediate_size"
    shared_ffn = text.size(shared) if text.get(shared) else None
    experts = Experts(
        count=count,
        top_k=top_k,
        ffn=text.size("moe_intermediate_size", 1408),
        activation="silu",
        score="softmax",
        scale_input=False,
        router_loss=text.number("router_aux_loss_coef", 0.001),
        published="mlp",
        router="gate",
        shared_ffn=shared_ffn,
        shared_gate=shared_ffn is not None,
    )
    return {number: experts for number in range(step - 1, layers, step) if number not in dense}
