"""The rows of a weight table for the blocks that all families share. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vlmkit.specs.shapes import DecoderShape, TowerShape
from vlmkit.weights.table import EMBEDDING_KEY, OUTPUT_KEY, GateUp, Part, Qkv, StackedExperts, Weight


@dataclass(frozen=True)
class DecoderNames:
    """Where a family publishes its decoder. `feed_forward` is relative to a layer, and `router` to that."""

    model: str
    output_layer: str
    feed_forward: str
    router: str = "router"


@dataclass(frozen=True)
class TowerNames:
    """Where a family publishes its tower's layers. The others are relative to a layer."""

    layers: str
    attention_norm: str
    qkv: tuple[str, ...]
    attention_output: str
    mlp_norm: str
    fc1: str
    fc2: str


def layer_norm(key_stem: str, published: str, width: int, part: Part) -> Iterator[Weight]:
    yield Weight(f"{key_stem}weight", (f"{published}.weight",), (width,), part, mean=1.0)
    yield Weight(f"{key_stem}bias", (f"{published}.bias",), (width,), part)


def column_linear(key: str, published: str, shape: tuple[int, int], part: Part, std: float) -> Iterator[Weight]:
    yield Weight(f"{key}.weight", (f"{published}.weight",), shape, part, split="tensor", std=std)
    yield Weight(f"{key}.bias", (f"{published}.bias",), shape[:1], part, split="tensor")


def row_linear(key: str, published: str, shape: tuple[int, int], part: Part, std: float) -> Iterator[Weight]:
    weight, bias = column_linear(key, published, shape, part, std)
    yield from (weight, replace(bias, split=None))


def tower_weights(tower: TowerShape, names: TowerNames, block: str = "encoder") -> Iterator[Weight]:
    width, std = tower.hidden, tower.init_std
    residual_std = std / math.sqrt(2 * tower.layers)
    for layer in range(tower.layers):
        attention = f"vision_model.{block}.layers.{layer}.self_attention"
        mlp = f"vision_model.{block}.layers.{layer}.mlp"
        at = f"{names.layers}.{layer}."
        yield from layer_norm(f"{attention}.linear_qkv.layer_norm_", at + names.attention_norm, width, "vision")
        kept = 2 if tower.attention_bias else 1  # Of a linear's weight and bias.
        for kind, shape, spread in (("weight", (3 * width, width), std), ("bias", (3 * width,), 0.0))[:kept]:
            published = tuple(f"{at}{name}.{kind}" for name in names.qkv)
            packing = Qkv(tower.heads, 1)
            yield Weight(f"{attention}.linear_qkv.{kind}", published, shape, "vision", packing, "tensor", std=spread)
        output = at + names.attention_output
        yield from [*row_linear(f"{attention}.linear_proj", output, (width, width), "vision", residual_std)][:kept]
        yield from layer_norm(f"{mlp}.linear_fc1.layer_norm_", at + names.mlp_norm, width, "vision")
        yield from column_linear(f"{mlp}.linear_fc1", at + names.fc1, (tower.ffn, width), "vision", std)
        yield from row_linear(f"{mlp}.linear_fc2", at + names.fc2, (width, tower.ffn), "vision", residual_std)


def decoder_weights(decoder: DecoderShape, names: DecoderNames) -> Iterator[Weight]:
    table, output = (decoder.vocab, decoder.hidden), (names.output_layer,)
    embedding = _matrix(EMBEDDING_KEY, (f"{names.model}.embed_tokens.weight",), table, decoder.init_std)
    yield replace(embedding, aliases=output if decoder.tied else ())
    for layer in range(decoder.layers):
        for weight in _layer_weights(decoder, names, layer):
            published = tuple(f"{names.model}.layers.{layer}.{name}" for name in weight.published)
            yield replace(
                weight, key=f"language_model.decoder.layers.{layer}.{weight.key}", published=published, layer=layer
            )
    final_norm = _norm("language_model.decoder.final_layernorm.weight", f"{names.model}.norm.weight", decoder.hidden)
    yield replace(final_norm, layer=-1)
    if not decoder.tied:
        shape = (decoder.output_vocab, decoder.hidden)
        yield replace(_matrix(OUTPUT_KEY, output, shape, decoder.init_std), layer=-1)


def _norm(key: str, published: str, width: int) -> Weight:
    return Weight(key, (published,), (width,), "language", mean=1.0)


def _matrix(key: str, published: tuple[str, ...], shape: tuple[int, ...], std: float) -> Weight:
    return Weight(key, published, shape, "language", split="tensor", std=std)


def _layer_weights(decoder: DecoderShape, names: DecoderNames, layer: int) -> Iterator[Weight]:
    hidden, std, mlp = decoder.hidden, decoder.init_std, names.feed_forward
    residual_std = std / math.sqrt(2 * decoder.layers)

    def gated_mlp(key: str, published: str, ffn: int) -> Iterator[Weight]:
        gate_up = (f"{published}.gate_proj.weight", f"{published}.up_proj.weight")
        yield replace(_matrix(f"{key}.linear_fc1.weight", gate_up, (2 * ffn, hidden), std), packing=GateUp())
        yield _matrix(f"{key}.linear_fc2.weight", (f"{published}.down_proj.weight",), (hidden, ffn), residual_std)

    attention = _cross_attention_weights if layer in decoder.cross_layers else _self_attention_weights
    yield from attention(decoder, residual_std)
    experts = decoder.experts
    if experts is None or layer not in experts.layers:
        yield _norm("mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight", hidden)
        yield from gated_mlp("mlp", mlp, decoder.ffn)
        return
    yield _norm("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", hidden)
    yield Weight("mlp.router.weight", (f"{mlp}.{names.router}.weight",), (experts.count, hidden), "language", std=std)
    for linear, name, shape, spread in (
        ("linear_fc1", "gate_up_proj", (experts.count, 2 * experts.ffn, hidden), std),
        ("linear_fc2", "down_proj", (experts.count, hidden, experts.ffn), residual_std),
    ):
        stacked = _matrix(f"mlp.experts.experts.{linear}.weight", (f"{mlp}.experts.{name}",), shape, spread)
        yield replace(stacked, packing=StackedExperts(), split="expert")
    if experts.shared_ffn:
        yield from gated_mlp("mlp.shared_experts", f"{mlp}.shared_expert", experts.shared_ffn)
    if experts.shared_gate:
        gate = (f"{mlp}.shared_expert_gate.weight",)
        yield Weight("mlp.shared_experts.gate_weight", gate, (1, hidden), "language", std=std)


def _self_attention_weights(decoder: DecoderShape, residual_std: float) -> Iterator[Weight]:
    yield _norm("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", decoder.hidden)
    names = tuple(f"self_attn.{letter}_proj.weight" for letter in "qkv")
    shape = ((decoder.heads + 2 * decoder.kv_heads) * decoder.head_dim, decoder.hidden)
    qkv = _matrix("self_attention.linear_qkv.weight", names, shape, decoder.init_std)
    yield replace(qkv, packing=Qkv(decoder.kv_heads, decoder.heads // decoder.kv_heads))
    yield from _attention_tail(decoder, "self_attention", "self_attn", decoder.qk_norm == "learned", residual_std)


def _cross_attention_weights(decoder: DecoderShape, residual_std: float) -> Iterator[Weight]:
    hidden, std = decoder.hidden, decoder.init_std
    for key, name in (("attention_gate", "cross_attn_attn_gate"), ("mlp_gate", "cross_attn_mlp_gate")):
        yield Weight(key, (name,), (1,), "language")
    yield _norm("cross_attention.linear_q.layer_norm_weight", "input_layernorm.weight", hidden)
    queries, keys_and_values = decoder.heads * decoder.head_dim, 2 * decoder.kv_heads * decoder.head_dim
    yield _matrix("cross_attention.linear_q.weight", ("cross_attn.q_proj.weight",), (queries, hidden), std)
    names = ("cross_attn.k_proj.weight", "cross_attn.v_proj.weight")
    kv = _matrix("cross_attention.linear_kv.weight", names, (keys_and_values, hidden), std)
    yield replace(kv, packing=Qkv(decoder.kv_heads, 0))
    yield from _attention_tail(decoder, "cross_attention", "cross_attn", True, residual_std)


def _attention_tail(decoder: DecoderShape, key: str, published: str, qk_norm: bool, std: float) -> Iterator[Weight]:
    for letter in "qk" if qk_norm else "":
        yield _norm(f"{key}.{letter}_layernorm.weight", f"{published}.{letter}_norm.weight", decoder.head_dim)
    shape = (decoder.hidden, decoder.heads * decoder.head_dim)
    yield _matrix(f"{key}.linear_proj.weight", (f"{published}.o_proj.weight",), shape, std)
