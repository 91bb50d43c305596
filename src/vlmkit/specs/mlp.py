"""A dense MLP, and a mixture of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vlmkit.specs.costs import Held, Product, TensorSizes
from vlmkit.specs.sublayer import Stream, Sublayer, linear
from vlmkit.weights.table import GateUp, Role, StackedExperts, Weight

Activation = Literal["silu", "gelu", "gelu_pytorch_tanh"]  # As transformers names them.
_ROUTER_BYTES = 24  # For each token and expert: scores, the choice, and the sort that orders the tokens.


class MlpNames(NamedTuple):
    """Its published modules."""

    fc1: tuple[str, ...]  # If it is gated, the gate and then the other.
    fc2: str
    norm: str = "post_attention_layernorm"


def gated_names(module: str) -> MlpNames:
    """Llama's."""
    return MlpNames((f"{module}.gate_proj", f"{module}.up_proj"), f"{module}.down_proj")


@dataclass(frozen=True)
class Mlp(Sublayer):
    ffn: int
    activation: Activation
    gated: bool  # Whether the activation of one half multiplies the other, as in SwiGLU and GeGLU.
    names: MlpNames
    bias: bool = False

    def weights(self, stream: Stream) -> Iterator[Weight]:
        yield from stream.norm.weights("mlp.linear_fc1.layer_norm_", self.names.norm, stream.width)
        yield from self.linears("mlp", stream)

    def linears(self, key: str, stream: Stream) -> Iterator[Weight]:
        inner, packing = (2 * self.ffn, GateUp()) if self.gated else (self.ffn, None)
        first, second, names = (inner, stream.width), (stream.width, self.ffn), self.names
        yield from linear(f"{key}.linear_fc1", names.fc1, first, "fc1", stream.std, bias=self.bias, packing=packing)
        yield from linear(f"{key}.linear_fc2", [names.fc2], second, "fc2", stream.output_std, bias=self.bias)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield "feed-forward channels", self.ffn

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        """The norm's input is the caller's to count, as recompute starts from it."""
        first, second = products
        inner, activated = sizes.shard(first.rows, first.outputs), sizes.shard(second.rows, second.inputs)
        kept = sizes.kept_by(first, sizes.stream, is_remade=True) + sizes.kept_by(second, activated, is_remade=True)
        gathered = sizes.stream * sizes.tp if sizes.sp else sizes.stream
        return Held(inner + kept, 1.5 * inner + sizes.stream + gathered)


@dataclass(frozen=True, kw_only=True)
class Experts(Sublayer):
    """Gated MLPs, of which a router picks some for each token, and maybe a shared one that all tokens pass."""

    count: int
    top_k: int
    ffn: int
    activation: Activation
    score: Literal["softmax", "sigmoid"]
    scale_input: bool  # Whether the routing weight scales an expert's input, rather than its output.
    router_loss: float
    published: str  # The module that holds them all.
    router: str  # Its name within that.
    shared_ffn: int | None = None
    shared_gate: bool = False

    @property
    def shared(self) -> Mlp | None:
        names = gated_names(f"{self.published}.shared_expert")
        return Mlp(self.shared_ffn, self.activation, True, names) if self.shared_ffn else None

    def weights(self, stream: Stream) -> Iterator[Weight]:
        width, at = stream.width, self.published
        yield from stream.norm.weights("pre_mlp_layernorm.", "post_attention_layernorm", width)
        yield from linear("mlp.router", [f"{at}.{self.router}"], (self.count, width), "router", stream.std, split=False)
        matrices: tuple[tuple[Role, str, tuple[int, ...], float], ...] = (
            ("fc1", "gate_up_proj", (self.count, 2 * self.ffn, width), stream.std),
            ("fc2", "down_proj", (self.count, width, self.ffn), stream.output_std),
        )
        for role, name, shape, std in matrices:
            stacked = Weight(f"mlp.experts.experts.linear_{role}.weight", (f"{at}.experts.{name}",), shape, std=std)
            yield replace(stacked, packing=StackedExperts(), split="expert", role=role, routes=self.top_k, module=at)
        if shared := self.shared:  # Its module holds its gate first.
            yield from (replace(weight, order=1) for weight in shared.linears("mlp.shared_experts", stream))
        if self.shared_gate:
            names = (f"{at}.shared_expert_gate.weight",)
            yield Weight("mlp.shared_experts.gate_weight", names, (1, width), std=stream.std)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        """The routed ones are split by `ep` and `etp`, which must divide `count` and `ffn`."""
        if self.shared_ffn:
            yield "shared expert channels", self.shared_ffn

    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        router, first, second, *of_shared = products
        copies = self.top_k * sizes.expert_padding
        gathered = sizes.shard(first.rows, copies * first.inputs) * sizes.layout.etp
        inner, activated = (sizes.shard(first.rows, copies * width) for width in (first.outputs, second.inputs))
        saved = sizes.shard(router.rows, router.inputs + self.count * _ROUTER_BYTES / sizes.entry) + inner
        saved += sizes.kept_by(first, gathered, is_remade=False) + sizes.kept_by(second, activated, is_remade=True)
        if self.scale_input:
            saved += gathered
        shared = self.shared.held(of_shared, sizes) if self.shared else Held()
        return Held(saved + shared.saved, max(1.5 * inner + 3 * gathered, shared.working))
