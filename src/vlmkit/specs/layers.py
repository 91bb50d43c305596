"""What each kind of sublayer states about itself: its weights, how they split, its FLOPs and what it keeps."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from vlmkit.specs.costs import Flops, Held, Product, TensorSizes
from vlmkit.weights.table import INPUT_SPLIT_ROLES, GateUp, Packing, Part, Plain, Qkv, Role, StackedExperts, Weight

Activation = Literal["silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"]  # As transformers names them.
_ROUTER_BYTES = 24  # For each token and expert: scores, the choice, and the sort that orders the tokens.


class Norm(NamedTuple):
    kind: Literal["RMSNorm", "LayerNorm"]
    eps: float
    zero_centered: bool = False  # Whether it scales by 1 + its weight.

    def weights(self, key_stem: str, published: str, width: int, order: int = 0) -> Iterator[Weight]:
        mean = 0.0 if self.zero_centered else 1.0
        yield Weight(f"{key_stem}weight", (f"{published}.weight",), (width,), mean=mean, order=order)
        if self.kind == "LayerNorm":
            yield Weight(f"{key_stem}bias", (f"{published}.bias",), (width,), order=order)


class Stream(NamedTuple):
    """The residual stream that a stack's sublayers read through a norm, and add to."""

    width: int
    norm: Norm
    std: float  # Of a fresh matrix that reads it.
    output_std: float  # Of one that writes to it.


class Sublayer(ABC):
    """A frozen dataclass. `nn/builders.py` has one builder for each kind."""

    extra: ClassVar[str | None] = None  # The package that has its fast kernels for a GPU, and our extra of that name.
    repeats_prompts: ClassVar[bool] = False  # Whether part of its work is done anew for each answer to a shared prompt.

    @abstractmethod
    def weights(self, stream: Stream) -> Iterator[Weight]:
        """In the order of use, with keys and published names that are relative to the layer."""

    @abstractmethod
    def split_sizes(self) -> Iterator[tuple[str, int]]:
        """The sizes that the tensor ranks must divide, each with what a message calls it."""

    def fp8_split_sizes(self) -> Iterator[tuple[str, int]]:
        """Those that they must also divide in fp8."""
        return iter(())

    @abstractmethod
    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        """What its module keeps. `products` has one for each of its weights with a role, as in `flops`."""

    def flops(self, products: Sequence[Product]) -> Iterator[Flops]:
        return (product.flops for product in products)


def linear(
    key: str,
    published: Sequence[str],
    shape: tuple[int, int],
    role: Role,
    std: float,
    *,
    bias: bool = False,
    packing: Packing | None = None,
    split: bool = True,
    order: int = 0,
) -> Iterator[Weight]:
    """`published` names the modules that it joins, and `shape` is [outputs, inputs]. Tensor ranks may `split` it."""
    weights, biases = (tuple(f"{name}.{kind}" for name in published) for kind in ("weight", "bias"))
    whole = Weight(f"{key}.weight", weights, shape, packing=packing or Plain(), module=key, order=order)
    yield replace(whole, split="tensor" if split else None, role=role, std=std)
    if bias:
        yield replace(
            whole,
            key=f"{key}.bias",
            published=biases,
            shape=shape[:1],
            packing=Plain() if isinstance(packing, Plain) else whole.packing,
            split="tensor" if split and role not in INPUT_SPLIT_ROLES else None,
        )


def under(
    key: str, published: str, weights: Iterable[Weight], part: Part, layer: int | None = None
) -> tuple[Weight, ...]:
    """Return weights of relative names as they stand in a model."""
    return tuple(
        replace(
            weight,
            key=f"{key}.{weight.key}",
            published=tuple(f"{published}.{name}" for name in weight.published),
            part=part,
            layer=layer,
        )
        for weight in weights
    )


class Mixer(Sublayer):
    """What lets tokens see each other."""

    heads: int  # What context ranks share out.


@dataclass(frozen=True)
class AttentionNames:
    """Its published modules. The defaults are Llama's."""

    norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class Attention(Mixer):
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
    gated: bool = False  # Whether each query has a gate beside it, whose sigmoid scales the head's output.
    window: int | None = None  # How many tokens it sees back, with the query's own.
    two_way_images: bool = False  # Whether the tokens of one image all see each other, within the window.

    @property
    def key_owner(self) -> Hashable | None:
        """Alike for the layers that attend to the same keys and values."""
        return None

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def pairs(self) -> str:
        """The count of `Work` that has its pairs of a query and a key."""
        if not self.causal:
            return "tower_pairs"
        return "local_pairs" if self.chunked or self.window else "causal_pairs"

    def weights(self, stream: Stream) -> Iterator[Weight]:
        key, names = "self_attention.linear_qkv", self.names
        queries = self.heads * (1 + self.gated)
        shape = ((queries + 2 * self.kv_heads) * self.head_dim, stream.width)
        packing = Qkv(self.kv_heads, queries // self.kv_heads)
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
        saved = sizes.kept_after_norm(firsts[0])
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
        keys = (projected - queries * (1 + self.gated)) / 2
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
        kept = sizes.kept_after_norm(first) + sizes.kept_after_activation(second, activated)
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
    transposed: bool = True  # As for `StackedExperts`.

    @property
    def shared(self) -> Mlp | None:
        names = gated_names(f"{self.published}.shared_expert")
        return Mlp(self.shared_ffn, self.activation, True, names) if self.shared_ffn else None

    def weights(self, stream: Stream) -> Iterator[Weight]:
        width, at = stream.width, self.published
        yield from stream.norm.weights("pre_mlp_layernorm.", "post_attention_layernorm", width)
        yield from linear("mlp.router", [f"{at}.{self.router}"], (self.count, width), "router", stream.std, split=False)
        yield from self.stacks(f"{at}.experts", stream)
        if shared := self.shared:  # Its module holds its gate first.
            yield from (replace(weight, order=1) for weight in shared.linears("mlp.shared_experts", stream))
        if self.shared_gate:
            names = (f"{at}.shared_expert_gate.weight",)
            yield Weight("mlp.shared_experts.gate_weight", names, (1, width), std=stream.std)

    def stacks(self, at: str, stream: Stream) -> Iterator[Weight]:
        """`at` is their published module."""
        width, packing = stream.width, StackedExperts(self.transposed)
        matrices: tuple[tuple[Role, str, tuple[int, ...], float], ...] = (
            ("fc1", "gate_up_proj", (self.count, 2 * self.ffn, width), stream.std),
            ("fc2", "down_proj", (self.count, width, self.ffn), stream.output_std),
        )
        for role, name, shape, std in matrices:
            stacked = Weight(f"mlp.experts.experts.linear_{role}.weight", (f"{at}.{name}",), shape, std=std)
            yield replace(stacked, packing=packing, split="expert", role=role, routes=self.top_k, module=at)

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
        saved += sizes.kept_by(first, gathered, is_remade=False) + sizes.kept_after_activation(second, activated)
        if sizes.te_experts:  # Megatron's plain SwiGLU keeps both factors, and their product for the routing weight.
            saved += activated * (2 if self.scale_input else 3)
        if self.scale_input:
            saved += gathered
        shared = self.shared.held(of_shared, sizes) if self.shared else Held()
        return Held(saved + shared.saved, max(1.5 * inner + 3 * gathered, shared.working))
