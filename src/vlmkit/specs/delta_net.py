"""A gated delta net: in place of attention, each head keeps a matrix that every token decays, corrects and reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vlmkit.specs.costs import SCAN_CHUNK, Flops, Held, Product, TensorSizes
from vlmkit.specs.layers import Mixer, Stream, linear
from vlmkit.weights.table import Interleaved, Weight

_KEY, _PUBLISHED = "self_attention", "linear_attn"


@dataclass(frozen=True)
class DeltaNet(Mixer):
    """Each tensor lies key head by key head, with the value heads that it serves, so ranks take whole stretches."""

    extra = "fla"
    repeats_prompts = True

    heads: int  # Of queries and keys.
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the causal convolution.

    @property
    def served(self) -> int:
        """The value heads of one key head."""
        return self.value_heads // self.heads

    @property
    def convolved(self) -> tuple[int, int, int]:
        """A key head's channels of query, key and values."""
        return self.key_dim, self.key_dim, self.served * self.value_dim

    @property
    def projected(self) -> tuple[tuple[int, ...], ...]:
        """Those, then its channels of the rate of correction, of the decay and of the output's gate."""
        return self.convolved, (self.served,), (self.served,), self.convolved[-1:]

    def weights(self, stream: Stream) -> Iterator[Weight]:
        """A fresh head forgets over ten to a thousand tokens."""
        names = [f"{_PUBLISHED}.in_proj_{name}" for name in ("qkv", "b", "a", "z")]
        shape = (self.heads * sum(map(sum, self.projected)), stream.width)
        packing = Interleaved(self.heads, self.projected)
        yield from stream.norm.weights(f"{_KEY}.in_proj.layer_norm_", "input_layernorm", stream.width, order=-2)
        yield from linear(f"{_KEY}.in_proj", names, shape, "qkv", stream.std, packing=packing)
        taps = self._own(
            "taps", "conv1d.weight", (self.heads * sum(self.convolved), self.taps), 0, (3 * self.taps) ** -0.5
        )
        yield replace(taps, packing=Interleaved(self.heads, (self.convolved,), published_row=(1, self.taps)))
        yield self._own("log_rate", "A_log", (self.value_heads,), 0.0, 0.5)
        yield self._own("step_bias", "dt_bias", (self.value_heads,), -4.6, 1.0)
        yield replace(self._own("gain", "norm.weight", (self.value_dim,), 1.0, 0.0), split=None)
        shape = (stream.width, self.value_heads * self.value_dim)
        yield from linear(f"{_KEY}.out_proj", [f"{_PUBLISHED}.out_proj"], shape, "proj", stream.output_std)

    def _own(self, key: str, published: str, shape: tuple[int, ...], mean: float, std: float) -> Weight:
        names = (f"{_PUBLISHED}.{published}",)
        return Weight(f"{_KEY}.{key}", names, shape, split="tensor", mean=mean, std=std, module=_KEY, order=-1)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield "key heads in each delta net", self.heads

    def fp8_split_sizes(self) -> Iterator[tuple[str, int]]:
        yield (
            "groups of 16 outputs, which fp8 needs, in each delta net",
            self.heads * sum(map(sum, self.projected)) // 16,
        )

    def flops(self, products: Sequence[Product]) -> Iterator[Flops]:
        """Those of nn/delta_rule.py, whose backward pass makes the scores and the corrections again."""
        yield from super().flops(products)
        keys, values, passes = 2 * self.heads * self.key_dim, 2 * self.value_heads * self.value_dim, products[-1].passes
        yield Flops("scan_pairs", 2 * keys + 2 * values, passes * (6 * keys + 5 * values))
        yield Flops("scan_readers", 2 * values * self.key_dim, passes * 5 * values * self.key_dim)
        yield Flops("scan_writers", values * self.key_dim, passes * 2 * values * self.key_dim)

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        first, output = products
        projected, values = sizes.shard("tokens", first.outputs), sizes.shard("tokens", output.inputs)
        convolved = sizes.shard("tokens", self.heads * sum(self.convolved))
        saved = sizes.kept_after_norm(first) + sizes.kept_after_activation(output, values)
        if first.passes:  # The norm's input.
            saved += sizes.stream
        if output.passes:  # For each chunk, the state before it and a triangular inverse, in fp32.
            of_chunks = sizes.shard(
                "tokens", self.value_heads * (self.key_dim * self.value_dim / SCAN_CHUNK + SCAN_CHUNK)
            )
            saved += projected + convolved + values + of_chunks * 4 / sizes.entry
            saved += convolved if sizes.layout.cp > 1 else 0  # As it arrived from the other ranks.
        return Held(saved, projected + convolved + 2 * values)
