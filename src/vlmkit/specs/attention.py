"""Attention of a sequence to itself, and of text to image features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vlmkit.specs.costs import Flops, Held, Product, TensorSizes
from vlmkit.specs.sublayer import Stream, Sublayer, linear
from vlmkit.weights.table import Qkv, Weight


@dataclass(frozen=True)
class AttentionNames:
    """Its published modules. The defaults are Llama's."""

    norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class Attention(Sublayer):
    heads: int
    kv_heads: int
    head_dim: int
    names: AttentionNames = AttentionNames()
    causal: bool = True  # Text is, and a tower is not.
    rotary: bool = True
    chunked: bool = False  # Whether it attends only within the decoder's chunks.
    windowed: bool = False  # Whether each segment of queries has keys of its own, which are copied.
    qk_norm: Literal["learned", "weightless"] | None = None  # A weightless one applies only after a rotary.
    bias: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def pairs(self) -> str:
        """The count of `Work` that has its pairs of a query and a key."""
        if not self.causal:
            return "tower_pairs"
        return "chunked_pairs" if self.chunked else "causal_pairs"

    def weights(self, stream: Stream) -> Iterator[Weight]:
        key, names = "self_attention.linear_qkv", self.names
        shape = ((self.heads + 2 * self.kv_heads) * self.head_dim, stream.width)
        packing = Qkv(self.kv_heads, self.heads // self.kv_heads)
        yield from stream.norm.weights(f"{key}.layer_norm_", names.norm, stream.width, order=-2)
        yield from linear(key, names.qkv, shape, "qkv", stream.std, bias=self.bias, packing=packing)
        yield from self._norms_and_output("self_attention", stream, order=-1)  # Megatron makes its output layer first.

    def _norms_and_output(self, key: str, stream: Stream, order: int = 0) -> Iterator[Weight]:
        if self.qk_norm == "learned":
            for letter, name in zip("qk", self.names.qk_norms, strict=True):
                yield from stream.norm.weights(f"{key}.{letter}_layernorm.", name, self.head_dim)
        names, shape = [self.names.output], (stream.width, self.width)
        yield from linear(f"{key}.linear_proj", names, shape, "proj", stream.output_std, bias=self.bias, order=order)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield "KV heads" if self.causal else "heads", self.kv_heads

    def flops(self, products: Sequence[Product]) -> Iterator[Flops]:
        """Each pair takes a product for its score and one for its value, and the backward pass twice that."""
        yield from super().flops(products)
        yield Flops(self.pairs, 4 * self.width, 8 * self.width if products[-1].passes else 0)

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        *firsts, output = products
        queries = sizes.shard(output.rows, self.width)
        projected = sum(sizes.shard(product.rows, product.outputs) for product in firsts)
        saved = sizes.kept_by(firsts[0], sizes.stream, is_remade=True)
        saved += sizes.kept_by(output, queries, is_remade=sizes.layout.cp == 1)
        if firsts[0].passes:  # The norm's input.
            saved += sizes.stream
        if output.passes:
            saved += self._kept_by_kernel(queries, projected, sizes)
        return Held(saved, projected + 3 * queries)

    def _kept_by_kernel(self, queries: float, projected: float, sizes: TensorSizes) -> float:
        """Its inputs and its output, and what the rotary and the QK norms before it keep."""
        if self.windowed:
            return 2 * queries + 2 * sizes.shard("tower_keys", self.width)
        keys = (projected - queries) / 2
        of_norms = {None: 0, "learned": queries, "weightless": queries + keys}[self.qk_norm]
        return projected + 2 * queries + keys + of_norms


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Attention):
    """Its keys and values are of image features. Tanh gates scale its output, and that of its layer's MLP."""

    gates: tuple[str, str]  # Their published names.
    readers: int  # The layers that read the same features.
    causal: bool = False
    rotary: bool = False
    windowed: bool = True
    qk_norm: Literal["learned"] = "learned"

    @property
    def pairs(self) -> str:
        return "cross_pairs"

    def weights(self, stream: Stream) -> Iterator[Weight]:
        key, (query, *key_and_value) = "cross_attention", self.names.qkv
        for gate, name in zip(("attention_gate", "mlp_gate"), self.gates, strict=True):
            yield Weight(gate, (name,), (1,))
        yield from stream.norm.weights(f"{key}.linear_q.layer_norm_", self.names.norm, stream.width)
        yield from linear(f"{key}.linear_q", [query], (self.width, stream.width), "q", stream.std)
        shape, packing = (2 * self.kv_heads * self.head_dim, stream.width), Qkv(self.kv_heads, 0)
        (matrix,) = linear(f"{key}.linear_kv", key_and_value, shape, "kv", stream.std, packing=packing)
        yield replace(matrix, rows="features")
        yield from self._norms_and_output(key, stream)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield "KV heads", self.kv_heads

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        (_, of_features, output), (saved, working) = products, super().held(products, sizes)
        if output.trains:  # Each gate keeps what it scales.
            saved += 2 * sizes.stream
        if of_features.trains or of_features.ranks:
            saved += sizes.between_layers("features") / self.readers
        return Held(saved, working)

    def _kept_by_kernel(self, queries: float, projected: float, sizes: TensorSizes) -> float:
        return projected + 2 * queries + 2 * sizes.shard("cross_keys", self.kv_heads * self.head_dim)
