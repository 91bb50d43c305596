"""A language model: an embedding, a stack of layers and an output layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from vlmkit.specs.mlp import Experts
from vlmkit.specs.stack import Block, Rotary, Stack
from vlmkit.specs.sublayer import under
from vlmkit.weights.table import EMBEDDING_KEY, MLP_ROLES, OUTPUT_KEY, Weight

_KEY = "language_model.decoder"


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
                weights = tuple(replace(each, rows="read") if each.role in MLP_ROLES else each for each in weights)
            weights = under(f"{_KEY}.layers.{number}", f"{model}.layers.{number}", weights, "language", number)
            yield Block("decoder", weights, layer)
        head = under(_KEY, model, self.norm.weights("final_layernorm.", "norm", self.hidden), "language", -1)
        if not self.tied:
            shape = (self.output_vocab, self.hidden)
            head += (Weight(OUTPUT_KEY, output, shape, split="tensor", layer=-1, std=std, role="output"),)
        yield Block("head", head)
