"""Read a config's text section into a decoder: Llama's, and those that descend from it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from vlmkit.models.settings import Settings, attention_heads, head_size, rotary_scaling, rotary_settings
from vlmkit.specs.layers import Attention, AttentionNames, CrossAttention, Experts, Mlp, Norm, gated_names
from vlmkit.specs.stack import Decoder, DecoderNames, Layer, Rotary, Temperature

_INPUT_ONLY_TOKENS = 8  # <|image|> is one, so it can never be a label.
_CROSS_GATES = ("cross_attn_attn_gate", "cross_attn_mlp_gate")
_CROSS_NAMES = AttentionNames(
    qkv=("cross_attn.q_proj", "cross_attn.k_proj", "cross_attn.v_proj"),
    output="cross_attn.o_proj",
    qk_norms=("cross_attn.q_norm", "cross_attn.k_norm"),
)


def read_decoder(
    text: Settings,
    names: DecoderNames,
    stack: Iterable[Layer],
    hidden: int,
    vocab: int,
    eps: float,
    theta: float,
    partial: bool = False,
) -> Decoder:
    """What Llama's descendants share, untied. `vocab`, `eps` and `theta` are the defaults of their settings.

    With `partial`, the caller reads how much of a head the rotary turns.
    """
    rotary, theta = rotary_settings(text, default_theta=theta)
    return Decoder(
        names=names,
        stack=tuple(stack),
        vocab=text.size("vocab_size", vocab),
        hidden=hidden,
        norm=Norm("RMSNorm", text.number("rms_norm_eps", eps)),
        init_std=text.number("initializer_range", 0.02),
        tied=False,
        rotary=Rotary(theta, adjacent_pairs=False, scaling=rotary_scaling(rotary, partial)),
    )


def read_llama(text: Settings, names: DecoderNames, tied: bool) -> Decoder:
    text.require(model_type="llama", hidden_act="silu", attention_bias=False, mlp_bias=False, attention_dropout=0.0)
    hidden = text.size("hidden_size", 4096)
    heads, kv_heads = attention_heads(text)
    layer = Layer(
        Attention(heads, kv_heads, head_size(text, hidden // heads)),
        Mlp(text.size("intermediate_size", 11008), "silu", gated=True, names=gated_names("mlp")),
    )
    stack = [layer] * text.size("num_hidden_layers", 32)
    return replace(read_decoder(text, names, stack, hidden, vocab=32000, eps=1e-6, theta=1e4), tied=tied)


def read_mllama(text: Settings, names: DecoderNames) -> Decoder:
    text.require(hidden_act="silu", dropout=0.0)
    layers, hidden = text.size("num_hidden_layers", 40), text.size("hidden_size", 4096)
    heads, kv_heads = attention_heads(text, heads=32, kv_heads=8)
    text.require(head_dim=hidden // heads)
    crossing = set(text.whole_numbers("cross_attention_layers", list(range(3, 40, 5))))
    if not crossing or max(crossing) >= layers:
        text.refuse("cross_attention_layers", f"must name some of the {layers} layers")
    to_text = Attention(heads, kv_heads, hidden // heads)
    to_images = CrossAttention(
        heads, kv_heads, hidden // heads, _CROSS_NAMES, gates=_CROSS_GATES, readers=len(crossing)
    )
    mlp = Mlp(text.size("intermediate_size", 14336), "silu", gated=True, names=gated_names("mlp"))
    stack = (Layer(to_images if number in crossing else to_text, mlp) for number in range(layers))
    decoder = read_decoder(text, names, stack, hidden, vocab=128256, eps=1e-5, theta=5e5)
    return replace(decoder, vocab=decoder.vocab + _INPUT_ONLY_TOKENS, input_only_tokens=_INPUT_ONLY_TOKENS)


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
    sections = read_sections(rotary, [24, 20, 20], decoder.head_dim // 2)
    return replace(decoder, rotary=replace(decoder.rotary, sections=sections), deepstack_levels=deepstack_levels)


def read_sections(rotary: Settings, default: list[int], pairs: int) -> tuple[int, ...]:
    sections = rotary.whole_numbers("mrope_section", default)
    if len(sections) != 3 or sum(sections) != pairs:
        rotary.refuse("mrope_section", f"must be three numbers that add up to half the channels that turn, {pairs}")
    return tuple(sections)


def _read_experts(text: Settings, layers: int) -> dict[int, Experts]:
    """By layer."""
    step, dense = text.size("decoder_sparse_step", 1), text.whole_numbers("mlp_only_layers", [])
    experts = read_qwen_experts(text, text.size(text.spelling("num_experts", "num_local_experts"), 60), 4, 1408)
    # Not in transformers' Qwen3-VL: the gated shared expert of Qwen's other MoE models, under the same names.
    shared = "shared_expert_intermediate_size"
    if text.get(shared):
        experts = replace(experts, shared_ffn=text.size(shared), shared_gate=True)
    return {number: experts for number in range(step - 1, layers, step) if number not in dense}


def read_qwen_experts(text: Settings, count: int, top_k: int, ffn: int) -> Experts:
    """`top_k` and `ffn` are the defaults of their settings."""
    if (top_k := text.size("num_experts_per_tok", top_k)) > count:
        text.refuse("num_experts_per_tok", f"is more than the {count} experts")
    return Experts(
        count=count,
        top_k=top_k,
        ffn=text.size("moe_intermediate_size", ffn),
        activation="silu",
        score="softmax",
        scale_input=False,
        router_loss=text.number("router_aux_loss_coef", 0.001),
        published="mlp",
        router="gate",
    )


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
