"""Llama's decoder, and Llama 3.2 Vision's, in which some layers attend to images."""

from collections.abc import Iterable
from dataclasses import replace

from vlmkit.models.settings import Settings, attention_heads, head_size, rotary_scaling, rotary_settings
from vlmkit.specs.attention import Attention, AttentionNames, CrossAttention
from vlmkit.specs.decoder import Decoder, DecoderNames
from vlmkit.specs.mlp import Mlp, gated_names
from vlmkit.specs.stack import Layer, Rotary
from vlmkit.specs.sublayer import Norm

_INPUT_ONLY_TOKENS = 8  # <|image|> is one, so it can never be a label.
_CROSS_GATES = ("cross_attn_attn_gate", "cross_attn_mlp_gate")
_CROSS_NAMES = AttentionNames(
    qkv=("cross_attn.q_proj", "cross_attn.k_proj", "cross_attn.v_proj"),
    output="cross_attn.o_proj",
    qk_norms=("cross_attn.q_norm", "cross_attn.k_norm"),
)


def read_decoder(
    text: Settings, names: DecoderNames, stack: Iterable[Layer], hidden: int, vocab: int, eps: float, theta: float
) -> Decoder:
    """What Llama's descendants share, untied. `vocab`, `eps` and `theta` are the defaults of their settings."""
    rotary, theta = rotary_settings(text, default_theta=theta)
    return Decoder(
        names=names,
        stack=tuple(stack),
        vocab=text.size("vocab_size", vocab),
        hidden=hidden,
        norm=Norm("RMSNorm", text.number("rms_norm_eps", eps)),
        init_std=text.number("initializer_range", 0.02),
        tied=False,
        rotary=Rotary(theta, adjacent_pairs=False, scaling=rotary_scaling(rotary)),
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
