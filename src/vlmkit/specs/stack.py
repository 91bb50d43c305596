"""A stack of layers, a decoder around one, and the blocks in which they list their weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from vlmkit.config.schema import Layout
from vlmkit.specs.costs import Flops, Product, TensorSizes
from vlmkit.specs.layers import Attention, CrossAttention, Experts, Mixer, Mlp, Norm, Stream, Sublayer, under
from vlmkit.weights.table import EMBEDDING_KEY, MLP_ROLES, OUTPUT_KEY, Weight

# `projector` is all that lies between the tower's layers and the decoder, and `head` all after the decoder's.
Place = Literal["patches", "tower", "projector", "embedding", "decoder", "head"]
_KEY = "language_model.decoder"


@dataclass(frozen=True)
class Scaling:
    kind: str  # transformers' `rope_type`, whose formula it is.
    original_length: int
    settings: tuple[tuple[str, float], ...]  # The formula's other `rope_parameters`.


@dataclass(frozen=True)
class Rotary:
    theta: float
    adjacent_pairs: bool  # Whether channel 2i turns with 2i + 1, rather than i with i + half.
    scaling: Scaling | None = None
    sections: tuple[int, ...] | None = None  # M-RoPE: the frequencies given to time, height and width.
    channels: int | None = None  # Only the first this many of a head turn, as if they were all of it.


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Mlp | Experts
    gates: tuple[str, str] | None = None  # The published names of tanh gates on what each of the two adds.

    @property
    def reads_images(self) -> bool:
        return isinstance(self.mixer, CrossAttention)

    def weights(self, stream: Stream) -> Iterator[Weight]:
        for number, (sublayer, residual) in enumerate(((self.mixer, "self_attn_bda"), (self.mlp, "mlp_bda"))):
            yield from sublayer.weights(stream)
            if self.gates:
                yield Weight(f"{residual}.gate", (self.gates[number],), (1,), mean=math.pi / 4)

    def with_products(self, products: Sequence[Product]) -> Iterator[tuple[Sublayer, list[Product]]]:
        """The mixer and then the MLP, each with its own of the layer's products."""
        yield self.mixer, [product for product in products if not product.in_mlp]
        yield self.mlp, [product for product in products if product.in_mlp]

    def flops(self, products: Sequence[Product]) -> Iterator[Flops]:
        return (each for sublayer, own in self.with_products(products) for each in sublayer.flops(own))

    def kept_between(self, products: Sequence[Product], sizes: TensorSizes) -> float:
        """The bytes that it keeps for the backward pass beyond what its sublayers do."""
        return 0


class Block(NamedTuple):
    """A layer, or what lies before or after the layers, with its weights under their full names."""

    place: Place
    weights: tuple[Weight, ...]
    layer: Layer | None = None


@dataclass(frozen=True, kw_only=True)
class Stack:
    stack: tuple[Layer, ...]
    hidden: int
    norm: Norm
    init_std: float
    rotary: Rotary | None

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def head_dim(self) -> int:
        """Of the rotary's table, which all layers share."""
        return self.attentions[0].head_dim

    @cached_property
    def attentions(self) -> list[Attention]:
        """Of the layers that attend, in their order."""
        return [layer.mixer for layer in self.stack if isinstance(layer.mixer, Attention)]

    @cached_property
    def sublayers(self) -> list[Sublayer]:
        """Each that differs from the others, once."""
        return list(dict.fromkeys(each for layer in self.stack for each in (layer.mixer, layer.mlp)))

    @cached_property
    def split_sizes(self) -> list[tuple[str, int]]:
        return [size for sublayer in self.sublayers for size in sublayer.split_sizes()]

    def layer_weights(self) -> list[tuple[Weight, ...]]:
        """Each layer's, under relative names. As in GPT-2, what writes to the stream starts smaller in a deep stack."""
        stream = Stream(self.hidden, self.norm, self.init_std, self.init_std / math.sqrt(2 * self.layers))
        weights = {layer: tuple(layer.weights(stream)) for layer in set(self.stack)}
        return [weights[layer] for layer in self.stack]


class DecoderNames(NamedTuple):
    """The published modules in which a family keeps its decoder."""

    model: str
    output_layer: str = "lm_head"


class Temperature(NamedTuple):
    """Layers without rotary scale their queries by 1 + scale * log(1 + (position + 1) // floor)."""

    scale: float
    floor: int


@dataclass(frozen=True, kw_only=True)
class Decoder(Stack):
    names: DecoderNames
    vocab: int
    tied: bool
    rotary: Rotary
    temperature: Temperature | None = None
    chunk: int | None = None  # The tokens within which a chunked attention stays.
    deepstack_levels: int = 0  # The first this many layers each have image features added to their output.
    input_only_tokens: int = 0  # The last this many of `vocab` have an embedding but no logit.
    embedding_scale: float = 1.0  # Of the text's embeddings, and not of image features.
    logit_cap: float | None = None  # A logit x becomes cap * tanh(x / cap).

    @property
    def output_vocab(self) -> int:
        return self.vocab - self.input_only_tokens

    @cached_property
    def heads(self) -> int:
        """What divides this divides the query heads of every layer."""
        return math.gcd(*(layer.mixer.heads for layer in self.stack))

    @cached_property
    def experts(self) -> Experts | None:
        """Those of the first layer that has any. Megatron needs all to be alike."""
        return next((layer.mlp for layer in self.stack if isinstance(layer.mlp, Experts)), None)

    @cached_property
    def expert_layers(self) -> list[int]:
        return [number for number, layer in enumerate(self.stack) if isinstance(layer.mlp, Experts)]

    @cached_property
    def cross_layers(self) -> list[int]:
        return [number for number, layer in enumerate(self.stack) if layer.reads_images]

    def pairs(self, start: float, stop: float, local: bool) -> float:
        """Of a query at these places of a sample and a key up to it, in a plain layer or one of chunks or a window."""
        window = max(attention.window or 0 for attention in self.attentions) if local else 0

        def before(length: float) -> float:
            reach = (local and self.chunk) or window or math.inf
            if length <= reach:
                return length * (length + 1) / 2
            return (
                before(reach) + (length - reach) * reach
                if window
                else length // reach * before(reach) + before(length % reach)
            )

        return before(stop) - before(start)

    def carried_width(self, layer: int, layout: Layout) -> int:
        """The channels that a rank's stream has beyond `hidden`, where it enters a pipeline chunk at this layer."""
        return 0

    def can_skip_rows(self, layout: Layout) -> bool:
        """Sequence parallelism needs equal counts of rows."""
        return not layout.sp

    def rows_of(self, weight: Weight, number: int) -> str | None:
        """The count of `Work` that a weight of this layer multiplies."""
        return "read" if weight.role in MLP_ROLES and self.skips_unread_rows(number) else weight.rows

    def skips_unread_rows(self, number: int) -> bool:
        """Whether this layer's MLP may pass over the rows that the loss does not read. A router's loss reads all."""
        is_plain = number not in self.expert_layers and number not in self.cross_layers
        return is_plain and self.deepstack_levels <= number == self.layers - 1

    def blocks(self) -> Iterator[Block]:
        model, output, std = self.names.model, (f"{self.names.output_layer}.weight",), self.init_std
        table = Weight(EMBEDDING_KEY, (f"{model}.embed_tokens.weight",), (self.vocab, self.hidden), split="tensor")
        yield Block("embedding", (replace(table, std=std, aliases=output if self.tied else ()),))
        for number, (layer, weights) in enumerate(zip(self.stack, self.layer_weights(), strict=True)):
            if self.skips_unread_rows(number):
                weights = tuple(replace(each, rows=self.rows_of(each, number)) for each in weights)
            weights = under(f"{_KEY}.layers.{number}", f"{model}.layers.{number}", weights, "language", number)
            yield Block("decoder", weights, layer)
        head = under(_KEY, model, self.norm.weights("final_layernorm.", "norm", self.hidden), "language", -1)
        if not self.tied:
            shape = (self.output_vocab, self.hidden)
            head += (Weight(OUTPUT_KEY, output, shape, split="tensor", layer=-1, std=std, role="output"),)
        yield Block("head", head)
