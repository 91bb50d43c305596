"""Layers with a norm on both sides of each sublayer, as Gemma 4 has in its decoder and its tower."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from vlmkit.config.schema import Layout
from vlmkit.specs.costs import Flops, Held, Product, TensorSizes
from vlmkit.specs.layers import Activation, Attention, Experts, Mlp, MlpNames, Stream, Sublayer, linear, under
from vlmkit.specs.stack import Block, Decoder, Layer, Rotary
from vlmkit.weights.table import Interleaved, Plain, Role, Weight

MLP_NORM = "pre_feedforward_layernorm"
BOUNDS = {"input_min": -math.inf, "input_max": math.inf, "output_min": -math.inf, "output_max": math.inf}
_AFTER_SUBLAYERS = 9  # The `order` of what a layer makes after Megatron has made those.


def clipped_linears(key: str, shapes: dict[str, tuple[int, int]], role: Role, std: float) -> Iterator[Weight]:
    """Linears of one input, by their published modules. Each holds its input and output within bounds of its own."""
    for number, (module, shape) in enumerate(shapes.items()):
        for name, value in BOUNDS.items():
            yield Weight(
                f"{key}.{number}.{name}", (f"{module}.{name}",), (1,), packing=Plain(()), mean=value, buffer=True
            )
        yield from linear(f"{key}.{number}.linear", [f"{module}.linear"], shape, role, std)


class KeyShape(NamedTuple):
    heads: int
    size: int

    def carried_width(self, layout: Layout) -> int:
        """A rank's keys and values, laid out in as many rows as it has of the stream."""
        return 2 * max(1, self.heads // layout.tp) * self.size * (layout.tp if layout.sp else 1)


class SharedKeys(NamedTuple):
    """One layer's keys and values, which are carried beside the stream for later layers to attend to."""

    layer: int
    followed_by: tuple[KeyShape, ...]  # Those that are added to the carried ones after these.


@dataclass(frozen=True, kw_only=True)
class NormedAttention(Attention):
    """Queries, keys and values are all normed, and the scores are not scaled."""

    own_rotary: Rotary | None = None  # In a decoder, whose layers differ in it.
    key_is_value: bool = False  # Whether one product gives both, before their norms.
    reuses_keys: bool = False  # Whether it takes the shared ones, and makes none.
    shared_keys: SharedKeys | None = None
    clipped: bool = False
    rotary: bool = False  # It turns its own heads, before they are shared.

    @property
    def key_shape(self) -> KeyShape:
        return KeyShape(self.kv_heads, self.head_dim)

    @property
    def key_owner(self) -> SharedKeys | None:
        return self.shared_keys

    @property
    def outputs(self) -> tuple[int, ...]:
        """Of the products for queries, keys and values, as far as it has them."""
        keys = self.kv_heads * self.head_dim
        return (self.width, keys, keys)[: 1 if self.reuses_keys else 2 if self.key_is_value else 3]

    @property
    def groups(self) -> int:
        """What the tensor ranks share out. Ranks that have parts of one key head put it together."""
        splits_keys = self.heads.bit_count() == 1 and self.kv_heads * self.head_dim % self.heads == 0
        return self.heads if splits_keys else self.kv_heads

    @property
    def pairs(self) -> str:
        return f"read_{super().pairs}" if self.reuses_keys else super().pairs

    def weights(self, stream: Stream) -> Iterator[Weight]:
        first, last, names = "self_attention.linear_qkv", "self_attention.linear_proj", self.names
        outputs, output_shape = self.outputs, (stream.width, self.width)
        if self.clipped:
            yield from stream.norm.weights("input_layernorm.", names.norm, stream.width)
            shapes = {name: (size, stream.width) for name, size in zip(names.qkv, outputs, strict=True)}
            yield from clipped_linears(first, shapes, "qkv", stream.std)
        else:
            yield from stream.norm.weights(f"{first}.layer_norm_", names.norm, stream.width)
            shape, packing = (
                (sum(outputs), stream.width),
                Interleaved(self.groups, tuple((size // self.groups,) for size in outputs)),
            )
            yield from linear(first, names.qkv[: len(outputs)], shape, "qkv", stream.std, packing=packing)
        for letter, name in zip("q" if self.reuses_keys else "qk", names.qk_norms, strict=False):
            yield from stream.norm.weights(f"self_attention.{letter}_layernorm.", name, self.head_dim)
        if self.clipped:
            yield from clipped_linears(last, {names.output: output_shape}, "proj", stream.output_std)
        else:
            yield from linear(last, [names.output], output_shape, "proj", stream.output_std)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield "heads" if self.groups == self.heads else "KV heads", self.groups

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        *firsts, output = products
        queries = sizes.shard(output.rows, self.width)
        keys = sizes.shard(sizes.rows, max(self.kv_heads, sizes.tp) * self.head_dim)
        projected = sum(sizes.shard(product.rows, product.outputs) for product in firsts)
        stream = sizes.between_layers(output.rows)
        saved = stream if firsts[0].passes else 0  # The norm's input.
        if self.clipped:
            saved += _kept_by_clipping(firsts, stream, sizes) + _kept_by_clipping([output], queries, sizes)
        else:
            saved += sizes.kept_after_norm(firsts[0]) + sizes.kept_by(output, queries, is_remade=sizes.layout.cp == 1)
        if output.passes:  # The inputs of the norms, and the kernel's inputs and output.
            saved += projected + 2 * queries + (0 if self.reuses_keys else 2 * keys)
        return Held(saved, projected + 3 * queries + 2 * keys)


def _kept_by_clipping(products: Sequence[Product], inputs: float, sizes: TensorSizes) -> float:
    """A bound keeps what it was given, to tell where the gradient stops."""
    kept = inputs if products[0].passes else 0
    for product in products:
        is_split = product.role in ("qkv", "fc1")
        outputs = sizes.shard(product.rows, product.outputs) if is_split else sizes.stream
        kept += sizes.kept_by(product, inputs, is_remade=not sizes.under_te) + outputs * product.backward
    return kept


@dataclass(frozen=True)
class ClippedMlp(Mlp):
    def weights(self, stream: Stream) -> Iterator[Weight]:
        names, width = self.names, stream.width
        yield from stream.norm.weights("pre_mlp_layernorm.", names.norm, width)
        yield from clipped_linears("mlp.linear_fc1", dict.fromkeys(names.fc1, (self.ffn, width)), "fc1", stream.std)
        yield from clipped_linears("mlp.linear_fc2", {names.fc2: (width, self.ffn)}, "fc2", stream.output_std)

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        *firsts, second = products
        activated = sizes.shard(second.rows, self.ffn)
        kept = _kept_by_clipping(firsts, sizes.stream, sizes) + _kept_by_clipping([second], activated, sizes)
        return Held(kept + 2 * activated, 4 * activated + 2 * sizes.stream)


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    """The experts and the shared MLP each lie between two norms. The router has a norm and two scales of its own."""

    @property
    def shared(self) -> Mlp:
        names = MlpNames(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
        return Mlp(self.shared_ffn or 0, self.activation, True, names)

    def weights(self, stream: Stream) -> Iterator[Weight]:
        def norm(key: str, published: str) -> Iterator[Weight]:
            return stream.norm.weights(f"mlp.{key}.", published, stream.width, order=3)

        yield Weight("mlp.router.scale", ("router.scale",), (stream.width,), mean=1.0, order=1)
        shape = (self.count, stream.width)
        yield from linear("mlp.router", ["router.proj"], shape, "router", stream.std, split=False)
        yield Weight("mlp.router.expert_scales", ("router.per_expert_scale",), (self.count,), mean=1.0, order=1)
        yield from norm("before_experts", f"{MLP_NORM}_2")
        yield from (replace(weight, order=2) for weight in self.stacks(self.published, stream))
        yield from norm("after_experts", "post_feedforward_layernorm_2")
        yield from norm("before_shared", MLP_NORM)
        yield from (replace(weight, order=2) for weight in self.shared.linears("mlp.shared_experts", stream))
        yield from norm("after_shared", "post_feedforward_layernorm_1")

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        saved, working = super().held(products, sizes)
        return Held(saved + 2 * sizes.shard(sizes.rows, sizes.width), working)


class LayerInputs(NamedTuple):
    """Each layer gates in an input of its own: a lookup of the token, plus a projection of its embedding."""

    width: int
    vocab: int
    pad: int  # The row that image tokens look up. It gets no gradient.
    activation: Activation


@dataclass(frozen=True)
class SandwichLayer(Layer):
    mixer: NormedAttention
    scaled: bool = False  # Whether a saved number multiplies its whole output.
    inputs: LayerInputs | None = None

    def weights(self, stream: Stream) -> Iterator[Weight]:
        def norm(key: str, published: str) -> Iterator[Weight]:
            return stream.norm.weights(f"{key}.", published, stream.width, order=_AFTER_SUBLAYERS)

        yield from self.mixer.weights(stream)
        yield from norm("after_attention", "post_attention_layernorm")
        yield from self.mlp.weights(stream)
        yield from norm("after_mlp", "post_feedforward_layernorm")
        if self.inputs:
            shape = (self.inputs.width, stream.width)
            for key, name, own_shape, std in (
                ("input_gate", "per_layer_input_gate", shape, stream.std),
                ("input_projection", "per_layer_projection", shape[::-1], stream.output_std),
            ):
                yield from linear(key, [name], own_shape, "layer_input", std, split=False, order=_AFTER_SUBLAYERS)
            yield from norm("after_input", "post_per_layer_input_norm")
        if self.scaled:
            yield Weight("output_scale", ("layer_scalar",), (1,), mean=1.0, buffer=True, order=-1)

    def with_products(self, products: Sequence[Product]) -> Iterator[tuple[Sublayer, list[Product]]]:
        return super().with_products([product for product in products if product.role != "layer_input"])

    def flops(self, products: Sequence[Product]) -> Iterator[Flops]:
        yield from super().flops(products)
        yield from (product.flops for product in products if product.role == "layer_input")

    def kept_between(self, products: Sequence[Product], sizes: TensorSizes) -> float:
        """What its last norms and its own input's gate are given."""
        stream = sizes.between_layers(products[-1].rows)
        return 2 * stream + (stream * (2 + 3 * self.inputs.width / sizes.width) if self.inputs else 0)


@dataclass(frozen=True, kw_only=True)
class SandwichDecoder(Decoder):
    stack: tuple[SandwichLayer, ...]

    @property
    def layer_inputs(self) -> LayerInputs | None:
        return self.stack[0].inputs

    @cached_property
    def reuses_keys(self) -> bool:
        return any(layer.mixer.reuses_keys for layer in self.stack)

    @cached_property
    def split_sizes(self) -> list[tuple[str, int]]:
        table = [("rows of the per-layer table", self.layer_inputs.vocab)] if self.layer_inputs else []
        return [size for sublayer in self.sublayers for size in sublayer.split_sizes()] + table

    def can_skip_rows(self, layout: Layout) -> bool:
        """Context ranks trade equal shares of their queries."""
        return super().can_skip_rows(layout) and not (self.reuses_keys and layout.cp > 1)

    def skips_unread_rows(self, number: int) -> bool:
        """No other row depends on one in a layer that makes no keys, so all of such a layer may skip."""
        return super().skips_unread_rows(number) or self.stack[number].mixer.reuses_keys

    def rows_of(self, weight: Weight, number: int) -> str | None:
        is_late = weight.role == "layer_input" or (weight.role and self.stack[number].mixer.reuses_keys)
        return "read" if is_late and self.skips_unread_rows(number) else super().rows_of(weight, number)

    def carried_width(self, layer: int, layout: Layout) -> int:
        """The inputs of this layer and later ones, then the shared keys and values of earlier ones."""
        made = (each.mixer for each in self.stack[:layer] if each.mixer.shared_keys and not each.mixer.reuses_keys)
        inputs = self.layer_inputs.width * (self.layers - layer) if self.layer_inputs else 0
        return inputs + sum(attention.key_shape.carried_width(layout) for attention in made)

    def blocks(self) -> Iterator[Block]:
        embedding, *rest = super().blocks()
        yield embedding._replace(weights=embedding.weights + self._layer_input_weights())
        yield from rest

    def _layer_input_weights(self) -> tuple[Weight, ...]:
        if not (inputs := self.layer_inputs):
            return ()
        width, std = self.layers * inputs.width, self.init_std
        (projection,) = linear(
            "projection", ["per_layer_model_projection"], (width, self.hidden), "layer_input", std, split=False
        )
        weights = (
            replace(projection, rows="tokens"),
            *self.norm.weights("norm.", "per_layer_projection_norm", inputs.width),
            Weight("table.weight", ("embed_tokens_per_layer.weight",), (inputs.vocab, width), split="tensor", std=std),
        )
        return under("language_model.layer_inputs", self.names.model, weights, "language")
