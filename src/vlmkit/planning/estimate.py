"""Add up a model's blocks, stage by stage, into the memory and time of one layout."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from vlmkit.config.schema import Layout
from vlmkit.job.job import Job
from vlmkit.planning import memory
from vlmkit.planning.blocks import BlockUse, Entries, Holder, block_uses
from vlmkit.planning.devices import Device
from vlmkit.planning.timing import Clock, Load, Traffic, added, block_load, gradient_traffic, traffic
from vlmkit.planning.work import assumed_rows, assumed_work
from vlmkit.specs.costs import Held, Work

_VISION = ("patches", "tower", "projector")
_HOST_RATE = 8e9  # Bytes of offloaded state that are updated in a second, with the copies both ways.


class Memory(NamedTuple):
    """The bytes on the fullest rank of a stage. They add up to its peak."""

    parameters: float
    gradients: float
    optimizer: float
    decoder: float
    tower: float
    loss: float
    buffers: float


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    recompute: str
    micro_batches: int
    stages: list[Memory]
    seconds: float
    tensors: float  # What one device holds at most, or all the CPU ranks of one machine.
    allowance: float
    fits: bool

    @property
    def peak(self) -> float:
        return max(map(sum, self.stages))

    @property
    def needed(self) -> float:
        return self.tensors + self.allowance


class _Costs(NamedTuple):
    """Of each kind of block, on one rank."""

    seconds: list[float]
    held: list[Held]
    message: float
    inputs: float


class Planner:
    """Estimates any layout of one job's model. A search asks it hundreds of times, so it remembers the parts."""

    def __init__(self, job: Job, device: Device, per_node: int, work: Work | None = None) -> None:
        """`work` is a micro-batch's, and by default what the `plan` keys describe."""
        self.job, self.device, self.per_node = job, device, per_node
        self.work = work or assumed_work(job.config, job.architecture)
        self.clock = Clock(device, per_node, job.config.train.precision)
        uses, first_layer = block_uses(job, self.work.image_tokens > 0), -job.architecture.decoder.layers - 1
        numbers: dict[BlockUse, int] = {}
        kinds = [numbers.setdefault(use, len(numbers)) for use in uses]
        self._front, self._layers, self._head = kinds[:first_layer], kinds[first_layer:-1], kinds[-1]
        self._kinds, self._ordered = list(numbers), memory.in_module_order(job)
        self._whole = Counter(kinds)
        self._sample_tokens = assumed_rows(job.config, job.architecture).sample_tokens
        self._second_bytes = functools.cache(functools.partial(memory.second_model_bytes, job))
        self._loads = functools.cache(self._block_loads)
        self._costs = functools.cache(self._block_costs)
        self._chunks = functools.cache(self._blocks_by_chunk)
        self.whole_load = functools.cache(lambda recompute: self._load(self._whole, recompute))
        totals: Counter[tuple[Holder, bool]] = Counter()
        for kind, count in self._whole.items():
            for holder, learns, entries in self._kinds[kind].entries:
                totals[holder, learns] += count * entries
        self._all = replace(uses[-1], entries=tuple(Entries(*key, total) for key, total in totals.items()))

    def estimate(self, layout: Layout, recompute: str, exact: bool = True) -> Estimate:
        """Unless `exact`, the padding of DDP's buffers is left out, which saves a pass over the weight table."""
        costs, chunks, count = self.costs(layout, recompute), self._chunks(layout.stage_layers), self.rounds(layout)
        by_stage = [chunks[stage :: layout.stages] for stage in range(layout.stages)]
        states = memory.exact_state(self.job, layout, self._ordered) if exact else self._rough_state(layout, by_stage)
        stages = [
            self._memory(
                self._on_device(states[stage]), own, costs, _in_flight(layout.stages, layout.vpp, count, stage), layout
            )
            for stage, own in enumerate(by_stage)
        ]
        tensors = self.device.tensor_bytes([sum(stage) for stage in stages], layout, self.per_node)
        allowance = self.device.allowance(tensors, layout, self.per_node)
        fits = tensors + allowance <= self.device.memory
        return Estimate(layout, recompute, count, stages, self.seconds(layout, recompute), tensors, allowance, fits)

    def seconds(self, layout: Layout, recompute: str) -> float:
        costs, times = self.costs(layout, recompute), [0.0] * layout.stages
        for number, chunk in enumerate(self._chunks(layout.stage_layers)):
            for kind, count in chunk.items():
                times[number % layout.stages] += count * costs.seconds[kind]
        return self.step_seconds(layout, max(times), sum(times), costs.message)

    def rounds(self, layout: Layout) -> int:
        """The micro-batches of each data-parallel rank."""
        train = self.job.config.train
        return -(-train.global_batch // (layout.dp * train.micro_batch))

    def step_seconds(self, layout: Layout, slowest: float, total: float, message: float = 0) -> float:
        """`slowest` is a micro-batch's time on the slowest stage, and `total` on all together."""
        hops = 2 * layout.vpp * message / self.clock.rate(layout.world) * (layout.stages > 1)
        exchange = gradient_traffic(self.job, self._all.entries, layout) / layout.stages
        exchange /= self.clock.rate(layout.ranks_per_stage)
        if self.job.config.optim.offload and not self.device.is_cpu:
            slowest += (
                memory.block_state(self.job, self._all, layout).optimizer
                / layout.stages
                / _HOST_RATE
                / self.rounds(layout)
            )
        hidden = slowest * self.job.config.parallel.overlap
        return self.rounds(layout) * (slowest + hops) + (total - slowest) / layout.vpp + max(0, exchange - hidden)

    def mean_state(self, layout: Layout) -> float:
        return sum(self._on_device(memory.block_state(self.job, self._all, layout))) / layout.stages

    def _on_device(self, state: memory.State) -> memory.State:
        return state._replace(optimizer=0) if self.job.config.optim.offload and not self.device.is_cpu else state

    def whole_saved(self, layout: Layout, recompute: str) -> float:
        held = self.costs(layout, recompute).held
        return sum(held[kind].saved * count for kind, count in self._whole.items())

    def end_weights(self, layout: Layout, recompute: str) -> tuple[float, float]:
        """Return the time of all before the decoder's layers, and of all after them, each in mean layers."""
        seconds = self.costs(layout, recompute).seconds
        layer = sum(seconds[kind] for kind in self._layers) / len(self._layers)
        return sum(seconds[kind] for kind in self._front) / layer, seconds[self._head] / layer

    def step_traffic(self, layout: Layout, recompute: str) -> Traffic:
        """The most that any rank sends along each axis."""
        chunks, message = self._chunks(layout.stage_layers), self.costs(layout, recompute).message
        rounds, stages = self.rounds(layout), []
        for stage in range(layout.stages):
            own = sum(chunks[stage :: layout.stages], Counter())
            places = range(stage, len(chunks), layout.stages)
            messages = sum((place > 0) + (place < len(chunks) - 1) for place in places)
            each = traffic(self._load(own, recompute), layout)._replace(pp=messages * message)
            step = sum(n * gradient_traffic(self.job, self._kinds[kind].entries, layout) for kind, n in own.items())
            stages.append(Traffic(*(rounds * sent for sent in each))._replace(dp=step))
        return Traffic(*map(max, zip(*stages, strict=True)))

    def costs(self, layout: Layout, recompute: str) -> _Costs:
        return self._costs(layout.tp, layout.sp, layout.cp, layout.ep, layout.etp, layout.encoder_tp, recompute)

    def _block_costs(self, tp: int, sp: bool, cp: int, ep: int, etp: int, encoder_tp: int, recompute: str) -> _Costs:
        layout = Layout((), tp=tp, sp=sp, cp=cp, ep=ep, etp=etp, encoder_tp=encoder_tp)
        activations = memory.Activations(self.job, self.work, layout, recompute, self.device.is_cpu)
        seconds = [self.clock.seconds(load, layout) for load in self._loads(recompute)]
        return _Costs(seconds, list(map(activations.of, self._kinds)), activations.message(), activations.inputs())

    def _block_loads(self, recompute: str) -> list[Load]:
        return [block_load(self.job, block, self.work, recompute) for block in self._kinds]

    def _load(self, blocks: Counter[int], recompute: str) -> Load:
        return added((self._loads(recompute)[kind] for kind in blocks.elements()), Load())

    def _blocks_by_chunk(self, stage_layers: tuple[int, ...]) -> list[Counter[int]]:
        ends = itertools.pairwise([0, *itertools.accumulate(stage_layers)])
        chunks = [Counter(self._layers[start:stop]) for start, stop in ends]
        chunks[0].update(self._front)
        chunks[-1].update([self._head])
        return chunks

    def _rough_state(self, layout: Layout, by_stage: list[list[Counter[int]]]) -> list[memory.State]:
        each = [memory.block_state(self.job, block, layout) for block in self._kinds]
        stages = [[each[kind] for chunk in own for kind in chunk.elements()] for own in by_stage]
        if self.job.architecture.decoder.tied and layout.stages > 1:
            stages[-1].append(each[self._front[-1]])
        return [added(own, memory.State()) for own in stages]

    def _memory(
        self, state: memory.State, chunks: list[Counter[int]], costs: _Costs, moments: list[list[int]], layout: Layout
    ) -> Memory:
        """Each of `moments` counts the micro-batches that wait in each chunk for their backward pass."""
        saved, working, loss = [], 0.0, 0.0
        for chunk in chunks:
            decoder = tower = before = 0.0
            for kind, count in chunk.items():
                name, held = self._kinds[kind].place, costs.held[kind]
                if name in _VISION:
                    tower += count * held.saved
                else:
                    decoder += count * held.saved
                if name == "head":
                    loss = held.working
                elif name in (*_VISION, "embedding"):
                    before = max(before, held.working)
                else:
                    working = max(working, held.working)
            # While the blocks before the decoder's layers run, those hold nothing of that micro-batch.
            working = max(working, before - decoder)
            saved.append((decoder, tower, costs.inputs + costs.message * (layout.stages > 1)))
        counts = max(moments, key=functools.partial(math.sumprod, list(map(sum, saved))))
        decoder, tower, buffers = (math.sumprod(counts, part) for part in zip(*saved, strict=True))
        buffers += max(0, working - loss) + 2 * costs.message * (layout.stages > 1)
        # DDP fills its buffer from the parameters, before there is any optimizer state.
        copy = state.gradients / memory.GRADIENT_BYTES * memory.weight_bytes(self.job) / layout.vpp
        buffers = max(buffers, copy - state.optimizer - decoder - tower - loss)
        buffers = max(
            buffers,
            memory.rollout_bytes(self.job, layout, self._sample_tokens, self.device.is_cpu) - decoder - tower - loss,
        )
        state = state._replace(parameters=state.parameters + self._second_bytes(layout))
        return Memory(*state, decoder, tower, loss, buffers)


@functools.cache
def _in_flight(stages: int, vpp: int, micro_batches: int, stage: int) -> list[list[int]]:
    """Follow Megatron's one-forward-one-backward schedule, and return the counts by chunk at its fullest moments."""
    if vpp == 1:
        return [[min(micro_batches, stages - stage)]]
    ahead = 2 * (stages - stage - 1) + (vpp - 1) * stages
    counts, moments = [0] * vpp, set()
    for turn in range(last := min(micro_batches * vpp, ahead + stages * vpp)):
        counts[turn // stages % vpp] += 1
        # The counts move in even steps until the forward or the backward passes turn to another chunk.
        if turn == last - 1 or (turn >= ahead and 0 in ((turn + 1) % stages, (turn - ahead) % stages)):
            moments.add(tuple(counts))
        if turn >= ahead:
            counts[-1 - (turn - ahead) // stages % vpp] -= 1
    return [list(moment) for moment in sorted(moments)]


def planner_of(job: Job, device: Device) -> Planner:
    return Planner(job, device, job.config.launcher.devices or 1)
