"""What a rank sends, and how long it works. The times rank layouts; docs/planning.md says how far to trust them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from vlmkit.config.schema import Layout
from vlmkit.job.job import Job
from vlmkit.planning.blocks import BlockUse, Entries
from vlmkit.planning.devices import Device
from vlmkit.planning.memory import GRADIENT_BYTES, replicas, slices, weight_bytes
from vlmkit.specs.costs import Work
from vlmkit.weights.table import INPUT_SPLIT_ROLES

_OF_PEAK_FLOPS = 0.55
_OF_PEAK_RATE = 0.7
_SECONDS_PER_PASS = 3e-4  # To launch a layer's kernels. Routing takes twice that again.


class Load(NamedTuple):
    """One micro-batch in a block, before any split, with its backward pass and recompute. Loads add up."""

    flops: float = 0
    passes: float = 0
    reduced: float = 0  # Bytes that cross the tensor ranks.
    tower_reduced: float = 0
    attended: float = 0  # Bytes that go into attention and come out.
    tower_attended: float = 0
    routed: float = 0  # Bytes that go to experts and come back.
    weights: float = 0  # Bytes of weights and gradients that are read or written.
    expert_weights: float = 0


class Traffic(NamedTuple):
    """The bytes that one rank sends."""

    tp: float = 0
    cp: float = 0
    ep: float = 0
    etp: float = 0
    pp: float = 0
    dp: float = 0


def added[Row: tuple[float, ...]](rows: Iterable[Row], zero: Row) -> Row:
    row: Any = type(zero)
    return row(*map(sum, zip(zero, *rows, strict=True)))


def block_load(job: Job, use: BlockUse, work: Work, recompute: str) -> Load:
    size, is_layer = weight_bytes(job), use.layer is not None
    again = is_layer and use.backward and recompute == "full"
    mlp_again = is_layer and use.backward and recompute != "none"
    flops = sum(
        work.count(term.per) * (term.forward * (1 + (mlp_again if term.in_mlp else again)) + term.backward)
        for term in use.flops()
    )
    reduced = attended = routed = 0.0
    for product in use.products:
        passes = 1 + product.backward + (mlp_again if product.in_mlp else again)
        row_bytes = work.count(product.rows) * size * passes
        if product.routes:
            routed += row_bytes * product.routes * (product.inputs if product.role == "fc1" else product.outputs)
        elif product.role in INPUT_SPLIT_ROLES:  # A gather before its pair of products, and a scatter after.
            reduced += 2 * row_bytes * product.outputs
        if use.layer and not product.in_mlp:
            attended += row_bytes * (product.inputs if product.role == "proj" else product.outputs)
    passes = 1 + use.backward + again
    touched = [0.0, 0.0]
    for holder, learns, entries in use.entries if use.products else ():
        touched[holder == "expert"] += entries * (size * passes + learns * 2 * (size + GRADIENT_BYTES))
    in_tower = use.place in ("tower", "projector")
    exchanges = (0, reduced, 0, attended) if in_tower else (reduced, 0, attended, 0)
    return Load._make([flops, passes * (3 if routed else 1), *exchanges, routed, *touched])


def traffic(load: Load, layout: Layout) -> Traffic:
    """Between the ranks that share a micro-batch or a set of experts."""
    shards = layout.sequence_shards
    tower_cp = shards // layout.encoder_tp
    return Traffic(
        tp=(load.reduced * (layout.tp - 1) + load.tower_reduced * (layout.encoder_tp - 1)) / shards,
        cp=(load.attended * (1 - 1 / layout.cp) + load.tower_attended * (1 - 1 / tower_cp)) / shards,
        ep=load.routed * (1 - 1 / layout.ep) / shards,
        etp=load.routed * (layout.etp - 1) / shards,
    )


def gradient_traffic(job: Job, entries: Iterable[Entries], layout: Layout) -> float:
    """A step's reduce-scatter of gradients and gather of parameters."""
    own = (count / slices(holder, layout) * (1 - 1 / replicas(holder, layout)) for holder, on, count in entries if on)
    return sum(own) * (GRADIENT_BYTES + weight_bytes(job))


class Clock(NamedTuple):
    device: Device
    per_node: int
    precision: str | None

    def rate(self, span: int) -> float:
        """Bytes a second, in a group that spans so many consecutive ranks."""
        return _OF_PEAK_RATE * (self.device.link_rate if span <= self.per_node else self.device.network_rate)

    def seconds(self, load: Load, layout: Layout) -> float:
        device, sent, experts = self.device, traffic(load, layout), layout.ep * layout.etp
        return (
            load.flops / (layout.sequence_shards * _OF_PEAK_FLOPS * device.peak_flops(self.precision))
            + load.passes * _SECONDS_PER_PASS
            + (load.weights / layout.tp + load.expert_weights / experts) / (_OF_PEAK_RATE * device.memory_rate)
            + sent.tp / self.rate(layout.tp)
            + sent.cp / self.rate(layout.sequence_shards)
            + sent.ep / self.rate(experts)
            + sent.etp / self.rate(layout.etp)
        )


def bubble(layout: Layout, micro_batches: int) -> float:
    """The share of a step in which a stage waits for the pipeline to fill and drain, if all stages take as long."""
    return (layout.stages - 1) / (micro_batches * layout.vpp + layout.stages - 1)
