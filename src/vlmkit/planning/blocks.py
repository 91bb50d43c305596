"""A model as one job runs it: each block's matrix products in the order of use, and how far the gradient flows back.

They follow from the specs, so a family, a freeze policy or an adapter needs no formula of its own.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from typing import Literal, NamedTuple

from vlmkit.config.schema import Layout
from vlmkit.job.job import Job, Task
from vlmkit.specs.costs import Flops, Product
from vlmkit.specs.stack import Block, Layer, Place
from vlmkit.weights.table import EMBEDDING_KEY, Role, Weight, four_bit_bytes

Holder = Literal["whole", "tower", "decoder", "expert"]  # Which ranks share a weight out.

# The count of `Work` that a block's products multiply.
_ROWS = {"patches": "patches", "tower": "patches", "projector": "features", "decoder": "tokens", "head": "supervised"}


class Entries(NamedTuple):
    holder: Holder
    trains: bool
    entries: int


@dataclass(frozen=True)
class BlockUse:
    """What a job does with a block. Those that cost the same are equal."""

    place: Place
    layer: Layer | None
    products: tuple[Product, ...]
    entries: tuple[Entries, ...]
    backward: bool  # Whether the backward pass reaches it.

    def flops(self) -> Iterator[Flops]:
        if not self.layer:
            return (product.flops for product in self.products)
        return self.layer.flops(self.products)


def holder_of(weight: Weight) -> Holder:
    if weight.split == "tensor":
        return "decoder" if weight.part == "language" else "tower"
    return "expert" if weight.split else "whole"


def is_trained(job: Job, key: str) -> bool:
    return job.task != Task.EVAL and key not in job.frozen


def planned_backend(job: Job) -> str:
    """What `auto` will take, as far as can be told without importing it. Another installation may have the heavier."""
    config, launcher = job.config, job.config.launcher
    if config.model.backend != "auto":
        return config.model.backend
    may_have_te = launcher.container or launcher.python or config.train.precision == "fp8" or _is_te_installed()
    return "te" if may_have_te and not job.quantized and launcher.accelerator != "cpu" else "torch"


@functools.cache
def _is_te_installed() -> bool:
    return PathFinder.find_spec("transformer_engine") is not None


def skips_unread_rows(job: Job, layout: Layout) -> bool:
    """Whether the products that no later row depends on, such as the last MLP's, take only the supervised rows."""
    return job.architecture.decoder.can_skip_rows(layout) and planned_backend(job) == "torch"


def adapter_matrices(job: Job) -> dict[str, list[Weight]]:
    """By the key of their base weight: `a` and `b` of each of its adapters."""
    matrices: dict[str, list[Weight]] = defaultdict(list)
    for adapter in job.adapters:
        matrices[adapter.base.key] += [adapter.a, adapter.b]
    return matrices


def block_uses(job: Job, images: bool = True) -> list[BlockUse]:
    """Without `images`, no gradient is on its way to the tower, and cross-attention layers are skipped."""
    return list(_Walk(job).uses(images))


def weight_bytes(job: Job) -> int:
    return 4 if job.config.train.precision == "fp32" else 2


def _as_entries(job: Job, weight: Weight) -> int:
    """A weight in 4 bits counts as so many of the model's precision as take its room."""
    return four_bit_bytes(weight) // weight_bytes(job) if weight.key in job.quantized else weight.size


class _Walk:
    def __init__(self, job: Job) -> None:
        self.job, self.adapters = job, adapter_matrices(job)
        self.flows = False  # Whether something that the next product's input depends on trains.
        self.features_flow = False

    def uses(self, images: bool) -> Iterator[BlockUse]:
        architecture = self.job.architecture
        blocks, decoder = architecture.blocks, architecture.decoder
        yield from (self._use(block) for block in blocks if block.place in ("patches", "tower"))
        between = (weight for block in blocks if block.place == "projector" for weight in block.weights)
        yield self._use(Block("projector", tuple(between)))

        embedding, *layers, head = blocks[-decoder.layers - 2 :]
        self.features_flow = self.flows and images
        self.flows = self.features_flow and not decoder.cross_layers
        yield self._use(embedding)
        for block in layers:
            flowed, use = self.flows, self._use(block)
            if block.layer and block.layer.reads_images and not images:
                self.flows, use = flowed, BlockUse(block.place, None, (), use.entries, flowed)
            yield use

        use = self._use(head)
        if decoder.tied:
            use = replace(use, products=(self._product(architecture.weights[EMBEDDING_KEY], "output", "head"),))
        yield use

    def _use(self, block: Block) -> BlockUse:
        products = []
        entries: Counter[tuple[Holder, bool]] = Counter()
        for weight in block.weights:
            if weight.role:
                products.append(self._product(weight, weight.role, block.place))
                self.flows |= products[-1].backward
            for each in (weight, *self.adapters[weight.key]):
                learns = is_trained(self.job, each.key)
                entries[holder_of(each), learns] += _as_entries(self.job, each)
                self.flows |= learns
        counts = tuple(Entries(*key, count) for key, count in entries.items())
        return BlockUse(block.place, block.layer, tuple(products), counts, self.flows)

    def _product(self, weight: Weight, role: Role, place: Place) -> Product:
        return Product(
            role=role,
            rows=weight.rows or _ROWS[place],
            inputs=weight.shape[-1],
            outputs=weight.shape[-2],
            trains=is_trained(self.job, weight.key),
            passes=self.features_flow if weight.rows == "features" else self.flows,
            ranks=sum(a.shape[-2] for a in self.adapters[weight.key][::2]),
            routes=weight.routes,
            matrices=math.prod(weight.shape[:-2]),
        )
