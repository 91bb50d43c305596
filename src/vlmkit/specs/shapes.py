"""What a decoder and a vision tower look like, in terms that all families share."""

from dataclasses import dataclass
from typing import Literal

from vlmkit.specs.rotary import Llama3Scaling as Llama3Scaling
from vlmkit.specs.rotary import Rotary
from vlmkit.specs.rotary import YarnScaling as YarnScaling


@dataclass(frozen=True)
class Temperature:
    """Layers without rotary scale their queries by 1 + scale * log(1 + (position + 1) // floor)."""

    scale: float
    floor: int


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    ffn: int
    layers: frozenset[int]
    score: Literal["softmax", "sigmoid"]
    scale_input: bool  # Whether the routing weight scales an expert's input, rather than its output.
    router_loss: float
    shared_ffn: int | None = None
    shared_gate: bool = False


@dataclass(frozen=True)
class DecoderShape:
    vocab: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    eps: float
    init_std: float
    tied: bool
    rotary: Rotary
    qk_norm: Literal["learned", "weightless"] | None
    experts: Experts | None = None
    nope_layers: frozenset[int] = frozenset()
    temperature: Temperature | None = None
    chunked_layers: frozenset[int] = frozenset()
    chunk: int | None = None
    deepstack_levels: int = 0  # The first this many layers each have image features added to their output.
    cross_layers: frozenset[int] = frozenset()  # These attend to image features instead of to the text.
    input_only_tokens: int = 0  # The last this many of `vocab` have an embedding but no logit.

    @property
    def output_vocab(self) -> int:
        return self.vocab - self.input_only_tokens

    @property
    def expert_layers(self) -> list[int]:
        return sorted(self.experts.layers) if self.experts else []

    def is_moe(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers


@dataclass(frozen=True)
class TowerShape:
    layers: int
    hidden: int
    heads: int
    ffn: int
    eps: float
    init_std: float
    tanh_gelu: bool
    rotary: Rotary | None
    patch: int  # Pixels along one side of a patch.
    merge: int  # Patches along one side of the block that becomes one image token.
    attention_bias: bool = True

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads
