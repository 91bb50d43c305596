"""The terms in which a spec states its work and its memory. The planner fills them in for a job and a layout."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from vlmkit.config.schema import Layout
from vlmkit.weights.table import MLP_ROLES, Role

SCAN_CHUNK = 64


class ImageWork(NamedTuple):
    patches: float = 0  # Rows of the tower's layers.
    features: float = 0  # Rows of the projector.
    tower_pairs: float = 0  # Of a query and a key, in one layer.
    tower_keys: float = 0  # Rows that one layer's attention copies, where its windows overlap.
    cross_pairs: float = 0
    cross_keys: float = 0


class ScanWork(NamedTuple):
    """Of a layer that takes each sample `SCAN_CHUNK` tokens at a time, and hands a state from chunk to chunk."""

    scan_pairs: float  # Of two tokens in one chunk, in either order.
    scan_readers: float  # Tokens after their sample's first chunk.
    scan_writers: float  # Tokens before its last.

    @classmethod
    def of(cls, lengths: Iterable[int], times: float = 1) -> Self:
        pairs = readers = writers = 0
        for length in lengths:
            before_last = (length - 1) // SCAN_CHUNK * SCAN_CHUNK
            pairs += before_last * SCAN_CHUNK + (length - before_last) ** 2
            readers, writers = readers + max(0, length - SCAN_CHUNK), writers + before_last
        return cls(times * pairs, times * readers, times * writers)


@dataclass(frozen=True)
class Work:
    """What there is to do in a micro-batch. Padding counts in none of these."""

    tokens: float
    supervised: float
    causal_pairs: float  # Of a query and a key, in one layer.
    local_pairs: float  # The same, in a layer that attends within chunks or a window.
    read_causal_pairs: float  # Those of the two whose query is supervised.
    read_local_pairs: float
    image_tokens: float
    images: ImageWork
    scan: ScanWork

    def count(self, name: str, skips: bool = False) -> float:
        """`read` is the rows of a product that may skip those that the loss does not read."""
        if name == "read":
            return self.supervised if skips else self.tokens
        name = name if skips else name.removeprefix("read_")
        return getattr(next((part for part in (self.images, self.scan) if name in part._fields), self), name)


def pairs_within(rows: int, queries: Sequence[int], keys: Sequence[int]) -> int:
    """Return the pairs of a query and a key in those segments that lie in the first `rows`."""
    segments = zip(itertools.accumulate(queries), queries, keys, strict=True)
    return sum(length * seen for end, length, seen in segments if end <= rows)


class Flops(NamedTuple):
    """For each of one count of `Work`."""

    per: str
    forward: int
    backward: int
    in_mlp: bool = False


class Product(NamedTuple):
    """The matrix product of a weight that has a role, as one job runs it."""

    role: Role
    rows: str  # The count of `Work` that it multiplies.
    inputs: int
    outputs: int
    trains: bool
    passes: bool  # Whether its input needs a gradient.
    ranks: int  # Of its adapters, which run as one.
    routes: int  # For routed experts: how many each row goes to.
    matrices: int  # One, or one for each expert.

    @property
    def in_mlp(self) -> bool:
        return self.role in MLP_ROLES

    @property
    def backward(self) -> bool:
        return self.trains or self.passes or self.ranks > 0

    @property
    def flops(self) -> Flops:
        times = 2 * max(1, self.routes)
        base, down, up = self.inputs * self.outputs, self.inputs * self.ranks, self.outputs * self.ranks
        backward = base * (self.trains + self.passes) + down * (1 + self.passes) + 2 * up
        return Flops(self.rows, times * (base + down + up), times * backward, self.in_mlp)


class Held(NamedTuple):
    """Bytes on one rank."""

    saved: float = 0  # From the forward pass until the backward pass.
    working: float = 0  # On top of that, while the layer runs.


@dataclass(frozen=True)
class TensorSizes:
    """The bytes of one micro-batch's tensors on one rank, in the tower or in the decoder."""

    work: Work
    layout: Layout
    entry: int  # The bytes of one number.
    skips: bool  # As for `Work.count`.
    under_te: bool  # Transformer Engine's norms and linears make nothing again.
    te_experts: bool  # With adapters, the experts are ours under either backend.
    adapter_dropout: bool
    expert_padding: float  # How many times its even share of rows an expert is given.
    rows: str  # The count of `Work` in the residual stream.
    width: int  # Of the residual stream.
    tp: int
    sp: bool

    def shard(self, rows: str, width: float) -> float:
        """A tensor that all ranks of a sequence split, by its rows or its channels."""
        return self.work.count(rows, self.skips) * width * self.entry / self.layout.sequence_shards

    def between_layers(self, rows: str) -> float:
        """One of the stream's width, which only sequence parallelism splits among the tensor ranks."""
        return self.shard(rows, self.width) * (1 if self.sp else self.tp)

    @property
    def stream(self) -> float:
        return self.between_layers(self.rows)

    def kept_after_norm(self, product: Product) -> float:
        return self.kept_by(product, self.stream, is_remade=not self.under_te)

    def kept_after_activation(self, product: Product, input_bytes: float) -> float:
        """Adapters run on our own products under either backend."""
        return self.kept_by(product, input_bytes, is_remade=not (self.under_te and product.trains))

    def kept_by(self, product: Product, input_bytes: float, is_remade: bool) -> float:
        """A product keeps its input for a weight's gradient, unless it can make that again from what is kept."""
        is_remade = is_remade and product.passes
        if not product.ranks:
            return input_bytes if product.trains and not is_remade else 0
        narrow = self.shard(product.rows, product.ranks * max(1, product.routes)) * self.tp
        if self.adapter_dropout:  # The dropped input, and a mask of one byte for each entry.
            return narrow + input_bytes * (1 + product.passes / self.entry)
        return narrow if is_remade else narrow + input_bytes
