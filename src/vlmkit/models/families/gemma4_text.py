"""Read Gemma 4's decoder from a text config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlmkit.models.settings import Settings, head_size, rotary_scaling
from vlmkit.specs.layers import Activation, Mlp, Norm, gated_names
from vlmkit.specs.sandwich import (
    MLP_NORM,
    ExpertsBesideMlp,
    LayerInputs,
    NormedAttention,
    SandwichDecoder,
    SandwichLayer,
    SharedKeys,
)
from vlmkit.specs.stack import DecoderNames, Rotary, Scaling

SLIDING, GLOBAL = "sliding_attention", "full_attention"
_ROTARIES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_GELU: Activation = "gelu_pytorch_tanh"
_HEAD_SETTINGS = {"head_dim", "num_key_value_heads"}


def read_gemma4(text: Settings, names: DecoderNames, tied: bool) -> SandwichDecoder:
    text.require(hidden_activation=_GELU, attention_bias=False, attention_dropout=0.0)
    hidden, vocab, attentions = text.size("hidden_size", 2304), text.size("vocab_size", 262144), _read_attentions(text)
    mlp, inputs = _read_mlp(text), _read_layer_inputs(text, vocab)
    doubled = text.flag("use_double_wide_mlp", False)
    if attentions[-1].reuses_keys and (isinstance(mlp, ExpertsBesideMlp) or any(a.two_way_images for a in attentions)):
        text.refuse("num_kv_shared_layers", "is not implemented beside experts or two-way attention; only 0 is")
    wide = replace(mlp, ffn=2 * mlp.ffn) if doubled else mlp
    cap = "final_logit_softcapping"
    return SandwichDecoder(
        names=names,
        stack=tuple(SandwichLayer(each, wide if each.reuses_keys else mlp, None, True, inputs) for each in attentions),
        vocab=vocab,
        hidden=hidden,
        norm=Norm("RMSNorm", text.number("rms_norm_eps", 1e-6)),
        init_std=text.number("initializer_range", 0.02),
        tied=tied,
        rotary=_read_rotary(text, SLIDING if attentions[0].window else GLOBAL),
        embedding_scale=hidden**0.5,
        logit_cap=text.number(cap) if text.get(cap) else None,
    )


def _read_attentions(text: Settings) -> list[NormedAttention]:
    layers, heads = text.size("num_hidden_layers", 30), text.size("num_attention_heads", 8)
    kinds = text.get("layer_types", [SLIDING if (layer + 1) % 6 else GLOBAL for layer in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (SLIDING, GLOBAL) for kind in kinds):
        text.refuse("layer_types", f"needs {SLIDING} or {GLOBAL} for each of the {layers} layers")
    kinds = [*kinds[:-1], GLOBAL]  # transformers makes it so.
    if text.get("use_bidirectional_attention") != "vision":
        text.require(use_bidirectional_attention=None)
    key_is_value = text.flag("attention_k_eq_v", False)
    by_kind = {}
    for kind, (kv_heads, size) in _read_heads(text, kinds, key_is_value).items():
        if heads % kv_heads:
            text.refuse("num_attention_heads", f"is not a multiple of the {kv_heads} KV heads of {kind}")
        by_kind[kind] = NormedAttention(
            heads,
            kv_heads,
            size,
            window=text.size("sliding_window", 512) if kind == SLIDING else None,
            own_rotary=_read_rotary(text, kind),
            two_way_images=kind == SLIDING and text.has("use_bidirectional_attention"),
            key_is_value=key_is_value and kind == GLOBAL,
        )
    attentions = [by_kind[kind] for kind in kinds]
    if not text.get("num_kv_shared_layers"):
        return attentions
    first = layers - text.size("num_kv_shared_layers")
    makers = {kind: layer for layer, kind in enumerate(kinds[: max(0, first)])}  # The last of each kind.
    if makers.keys() != set(kinds):
        text.refuse("num_kv_shared_layers", "must leave a layer of each kind before those that share")
    for layer, kind in enumerate(kinds):
        if layer >= first or layer == makers[kind]:
            later = tuple(by_kind[other].key_shape for other in makers if makers[other] > makers[kind])
            shared = SharedKeys(makers[kind], later)
            attentions[layer] = replace(by_kind[kind], shared_keys=shared, reuses_keys=layer >= first)
    return attentions


def _read_heads(text: Settings, kinds: list[str], key_is_value: bool) -> dict[str, tuple[int, int]]:
    """Return each kind's KV heads and head size. transformers saves the global layers' as `per_layer_config`."""
    usual = text.size("num_key_value_heads", 4), head_size(text, 256)
    listed = {} if text.is_null("per_layer_config") else text.get("per_layer_config")
    if listed is None:
        kv_heads = text.size("num_global_key_value_heads", usual[0])
        return {SLIDING: usual, GLOBAL: (kv_heads if key_is_value else usual[0], text.size("global_head_dim", 512))}
    is_sound = isinstance(listed, Mapping) and all(
        str(layer).isdigit() and isinstance(own, Mapping) and own.keys() <= _HEAD_SETTINGS
        for layer, own in listed.items()
    )
    if not is_sound:
        text.refuse("per_layer_config", "may give layers only their head_dim and num_key_value_heads")
    own_settings: dict[int, Any] = {int(layer): own for layer, own in listed.items()}
    found: dict[str, tuple[int, int]] = {}
    for layer, kind in enumerate(kinds):
        own = Settings(own_settings.get(layer, {}), "per_layer_config.")
        shape = own.size("num_key_value_heads", usual[0]), head_size(own, usual[1])
        if found.setdefault(kind, shape) != shape:
            text.refuse("per_layer_config", f"must give all layers of {kind} the same heads")
    return found


def _read_rotary(text: Settings, kind: str) -> Rotary:
    text.require(rope_scaling=None)
    rotary = text.section("rope_parameters").section(kind) if text.get("rope_parameters") else Settings(_ROTARIES[kind])
    if (theta := rotary.number("rope_theta")) <= 1:
        rotary.refuse("rope_theta", "must be above 1")
    if rotary.get("rope_type") != "proportional":
        return Rotary(theta, adjacent_pairs=False, scaling=rotary_scaling(rotary))
    settings = tuple((name, rotary.number(name, 1.0)) for name in ("factor", "partial_rotary_factor"))
    return Rotary(theta, adjacent_pairs=False, scaling=Scaling("proportional", 0, settings))


def _read_mlp(text: Settings) -> Mlp | ExpertsBesideMlp:
    ffn = text.size("intermediate_size", 9216)
    if not text.flag("enable_moe_block", False):
        return Mlp(ffn, _GELU, gated=True, names=gated_names("mlp")._replace(norm=MLP_NORM))
    count, top_k = text.size("num_experts"), text.size("top_k_experts")
    if top_k > count:
        text.refuse("top_k_experts", f"is more than the {count} experts")
    return ExpertsBesideMlp(
        count=count,
        top_k=top_k,
        ffn=text.size("moe_intermediate_size"),
        activation=_GELU,
        score="softmax",
        scale_input=False,
        router_loss=0.0,  # Neither its config nor transformers has one.
        published="experts",
        router="router.proj",
        shared_ffn=ffn,
        transposed=False,
    )


def _read_layer_inputs(text: Settings, vocab: int) -> LayerInputs | None:
    if text.get("hidden_size_per_layer_input") == 0:
        return None
    if (rows := text.size("vocab_size_per_layer_input", 262144)) < vocab:
        text.refuse("vocab_size_per_layer_input", f"leaves some of the {vocab} tokens without a row")
    pad = text.get("pad_token_id", 0)
    if not isinstance(pad, int) or not 0 <= pad < rows:
        text.refuse("pad_token_id", "must be a token, as image tokens look up its per-layer inputs")
    return LayerInputs(text.size("hidden_size_per_layer_input", 256), rows, pad, _GELU)
