"""Llama 4's decoder: chunked attention, layers without rotary, and one routed expert beside a shared one."""

from dataclasses import replace
from typing import Literal

from vlmkit.models.decoders.llama import read_decoder
from vlmkit.models.settings import Settings, attention_heads, head_size
from vlmkit.specs.attention import Attention
from vlmkit.specs.decoder import Decoder, DecoderNames, Temperature
from vlmkit.specs.mlp import Experts, Mlp, gated_names
from vlmkit.specs.stack import Layer


def read_llama4(text: Settings, names: DecoderNames) -> Decoder:
    text.require(hidden_act="silu", attention_bias=False, attention_dropout=0.0, num_experts_per_tok=1)
    layers = text.size("num_hidden_layers", 48)
    chunk = None if text.is_null("attention_chunk_size") else text.size("attention_chunk_size", 8192)
    temperature = Temperature(text.number("attn_scale", 0.1), text.size("floor_scale", 8192))
    stack = map(Layer, _read_attentions(text, layers, chunk), _read_mlps(text, layers))
    decoder = read_decoder(text, names, stack, text.size("hidden_size", 5120), vocab=202048, eps=1e-5, theta=5e5)
    return replace(
        decoder,
        tied=text.flag("tie_word_embeddings", False),
        rotary=replace(decoder.rotary, adjacent_pairs=True),
        temperature=temperature if text.flag("attn_temperature_tuning", True) else None,
        chunk=chunk,
    )


def _read_attentions(text: Settings, layers: int, chunk: int | None) -> list[Attention]:
    # Despite its name, a 1 in no_rope_layers means that the layer uses rotary.
    uses_rotary = text.whole_numbers("no_rope_layers", []) or [
        (layer + 1) % text.size("no_rope_layer_interval", 4) for layer in range(layers)
    ]
    if len(uses_rotary) < layers:
        text.refuse("no_rope_layers", f"needs an entry for each of the {layers} layers")
    kinds = text.get(
        "layer_types", ["chunked_attention" if used and chunk else "full_attention" for used in uses_rotary]
    )
    known = ["full_attention", "chunked_attention"] if chunk else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) < layers or any(kind not in known for kind in kinds):
        text.refuse("layer_types", f"needs full_attention or chunked_attention for each of the {layers} layers")
    (heads, kv_heads), size = attention_heads(text, heads=40, kv_heads=8), head_size(text, 128)
    qk_norm: Literal["weightless"] | None = "weightless" if text.flag("use_qk_norm", True) else None
    return [
        Attention(heads, kv_heads, size, rotary=bool(used), chunked=kind == "chunked_attention", qk_norm=qk_norm)
        for used, kind in zip(uses_rotary[:layers], kinds, strict=False)
    ]


def _read_mlps(text: Settings, layers: int) -> list[Mlp | Experts]:
    step = 1 if text.has("moe_layers") else text.size("interleave_moe_layer_step", 1)
    expert_ffn = text.size("intermediate_size", 8192)
    moe_layers = text.whole_numbers("moe_layers", list(range(step - 1, layers, step)))
    if moe_layers and min(moe_layers) >= layers:
        text.refuse("moe_layers", f"names none of the {layers} layers")
    experts = Experts(
        count=text.size("num_local_experts", 16),
        top_k=1,
        ffn=expert_ffn,
        activation="silu",
        score="sigmoid",
        scale_input=True,
        router_loss=text.number("router_aux_loss_coef", 0.001),
        published="feed_forward",
        router="router",
        shared_ffn=expert_ffn,
    )
    dense = Mlp(text.size("intermediate_size_mlp", 16384), "silu", gated=True, names=gated_names("feed_forward"))
    return [experts if number in moe_layers else dense for number in range(layers)]
