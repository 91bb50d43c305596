"""A model as the planner sees it: blocks of matrix products in the order of use, and how far the gradient flows back.

They follow from the weight table, so a family, a freeze policy or an adapter needs no formula of its own.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vlmkit.config.layout import Layout
from vlmkit.job.job import Job, Task
from vlmkit.weights.adapters import Adapter
from vlmkit.weights.table import EMBEDDING_KEY, Weight

Kind = Literal["patches", "tower", "projector", "embedding", "layer", "cross", "head"]
Holder = Literal["whole", "tower", "decoder", "expert"]  # Which ranks share a weight out.

_MATRIX = re.compile(r"(?:linear_(\w+)|(router|projector|patch_embedding))\.weight$")
_TOWER_LAYER = re.compile(r"vision_model\.\w+\.layers\.\d+")


class Linear(NamedTuple):
    role: str  # qkv, q, kv, proj, fc1, fc2, router, projector, patch_embedding or output.
    rows: str  # The count of `Work` that it multiplies.
    inputs: int
    outputs: int
    trains: bool
    passes: bool  # Whether its input needs a gradient.
    in_mlp: bool = False
    routes: int = 0  # For routed experts: how many each row goes to.
    ranks: int = 0  # Of its adapters, which run as one.

    @property
    def backward(self) -> bool:
        return self.trains or self.passes or self.ranks > 0


class Attention(NamedTuple):
    pairs: str  # The count of `Work`.
    width: int  # Of all query heads.
    backward: bool


class Entries(NamedTuple):
    holder: Holder
    trains: bool
    entries: int


@dataclass(frozen=True)
class Block:
    """Layers that cost the same are equal."""

    kind: Kind
    linears: tuple[Linear, ...]
    attention: Attention | None
    entries: tuple[Entries, ...]
    backward: bool  # Whether the backward pass reaches it.


@dataclass(frozen=True)
class Blocks:
    front: tuple[Block, ...]  # On the first stage, before the decoder's layers.
    layers: tuple[Block, ...]
    head: Block

    def __iter__(self) -> Iterator[Block]:
        return iter((*self.front, *self.layers, self.head))


def holder_of(weight: Weight) -> Holder:
    if weight.split == "tensor":
        return "decoder" if weight.part == "language" else "tower"
    return "expert" if weight.split else "whole"


def trains(job: Job, key: str) -> bool:
    return job.task != Task.EVAL and key not in job.frozen


def skips_unread_rows(job: Job, layout: Layout) -> bool:
    """Whether a dense last layer's MLP takes only the supervised rows."""
    config = job.config
    return not layout.sp and (config.model.backend == "torch" or config.launcher.accelerator == "cpu")


def blocks_of(job: Job, images: bool = True) -> Blocks:
    """Without `images`, no gradient is on its way to the tower, and cross-attention layers are skipped."""
    return _Walk(job, images).blocks()


class _Walk:
    def __init__(self, job: Job, images: bool) -> None:
        self.job, self.images, self.decoder = job, images, job.architecture.decoder
        self.adapters: dict[str, list[Adapter]] = defaultdict(list)
        for adapter in job.adapters:
            self.adapters[adapter.base.key].append(adapter)
        self.flows = False  # Whether something that the next product's input depends on trains.
        self.features_flow = False

    def blocks(self) -> Blocks:
        decoder, table = self.decoder, self.job.architecture.weights
        vision: dict[str, list[Weight]] = defaultdict(list)
        by_layer: dict[int | None, list[Weight]] = defaultdict(list)
        for weight in table.values():
            if weight.part == "language":
                by_layer[weight.layer].append(weight)
            elif layer := _TOWER_LAYER.match(weight.key):
                vision[layer[0]].append(weight)
            else:
                vision["patches" if len(vision) <= 1 else "projector"].append(weight)
        first, last = vision.pop("patches"), vision.pop("projector")
        front = [self._block("patches", first, "patches")]
        front += [self._block("tower", weights, "patches", "tower_pairs") for weights in vision.values()]
        front.append(self._block("projector", last, "features"))

        self.features_flow, self.flows = self.flows and self.images, False
        front.append(self._block("embedding", by_layer[None], "tokens"))
        self.flows |= self.features_flow and not decoder.cross_layers
        layers = tuple(self._layer(layer, by_layer[layer]) for layer in range(decoder.layers))

        head = self._block("head", by_layer[-1], "supervised")
        own = by_layer[-1][-1].key
        passes = layers[-1].backward or trains(self.job, by_layer[-1][0].key)
        learns = trains(self.job, EMBEDDING_KEY if decoder.tied else own)
        output = Linear("output", "supervised", decoder.hidden, decoder.output_vocab, learns, passes)
        return Blocks(tuple(front), layers, Block("head", (output,), None, head.entries, head.backward))

    def _layer(self, layer: int, weights: list[Weight]) -> Block:
        if layer not in self.decoder.cross_layers:
            pairs = "chunked_pairs" if layer in self.decoder.chunked_layers else "causal_pairs"
            block = self._block("layer", weights, "tokens", pairs)
            if self.decoder.deepstack_levels <= layer == self.decoder.layers - 1 and not self.decoder.is_moe(layer):
                linears = (each._replace(rows="read") if each.in_mlp else each for each in block.linears)
                return replace(block, linears=tuple(linears))
            return block
        flowed, block = self.flows, self._block("cross", weights, "tokens", "cross_pairs")
        if self.images:
            return block
        self.flows = flowed
        return Block("cross", (), None, block.entries, flowed)

    def _block(self, kind: Kind, weights: Sequence[Weight], rows: str, pairs: str = "") -> Block:
        linears, attention = [], None
        entries: Counter[tuple[Holder, bool]] = Counter()
        for weight in weights:
            adapters = self.adapters.get(weight.key, [])
            own = [weight, *(matrix for adapter in adapters for matrix in (adapter.a, adapter.b))]
            for each in own:
                entries[holder_of(each), trains(self.job, each.key)] += each.size
            if found := _MATRIX.search(weight.key):
                role = found[1] or found[2]
                if role == "proj":
                    attention = Attention(pairs, weight.shape[1], self.flows)
                linears.append(self._linear(role, rows, weight, adapters))
                self.flows |= linears[-1].backward
            self.flows |= any(trains(self.job, each.key) for each in own)
        counts = tuple(Entries(*key, count) for key, count in entries.items())
        return Block(kind, tuple(linears), attention, counts, self.flows)

    def _linear(self, role: str, rows: str, weight: Weight, adapters: list[Adapter]) -> Linear:
        experts = self.decoder.experts
        return Linear(
            role=role,
            rows="features" if role == "kv" else rows,
            inputs=weight.shape[-1],
            outputs=weight.shape[-2],
            trains=trains(self.job, weight.key),
            passes=self.features_flow if role == "kv" else self.flows,
            in_mlp=".mlp." in weight.key and weight.part != "projector",
            routes=experts.top_k if experts and weight.split == "expert" else 0,
            ranks=sum(adapter.a.shape[-2] for adapter in adapters),
        )
