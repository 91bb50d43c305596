"""Layers, a stack of them, and the blocks in which a model lists its weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from vlmkit.specs.attention import Attention, CrossAttention
from vlmkit.specs.costs import Product
from vlmkit.specs.mlp import Experts, Mlp
from vlmkit.specs.sublayer import Norm, Stream, Sublayer
from vlmkit.weights.table import Weight

# `projector` is all that lies between the tower's layers and the decoder, and `head` all after the decoder's.
Place = Literal["patches", "tower", "projector", "embedding", "decoder", "head"]
RESIDUAL_GATE = "residual gate"  # The `module` of such a weight.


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


@dataclass(frozen=True)
class Layer:
    mixer: Attention  # What lets tokens see each other.
    mlp: Mlp | Experts
    gates: tuple[str, str] | None = None  # The published names of tanh gates on what each of the two adds.

    @property
    def reads_images(self) -> bool:
        return isinstance(self.mixer, CrossAttention)

    def weights(self, stream: Stream) -> Iterator[Weight]:
        for number, (sublayer, residual) in enumerate(((self.mixer, "self_attn_bda"), (self.mlp, "mlp_bda"))):
            yield from sublayer.weights(stream)
            if self.gates:
                yield Weight(f"{residual}.gate", (self.gates[number],), (1,), mean=math.pi / 4, module=RESIDUAL_GATE)

    def with_products(self, products: Sequence[Product]) -> Iterator[tuple[Sublayer, list[Product]]]:
        """The mixer and then the MLP, each with its own of the layer's products."""
        yield self.mixer, [product for product in products if not product.in_mlp]
        yield self.mlp, [product for product in products if product.in_mlp]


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
        return self.stack[0].mixer.head_dim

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
