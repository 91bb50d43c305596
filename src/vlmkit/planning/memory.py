"""The bytes on a rank: state as Megatron's DDP and optimizer lay it out, and what a micro-batch leaves."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vlmkit.base.hardware import LOSS_CHUNK_ENTRIES, LOSS_CHUNK_ROWS, ROLLOUT_SLOTS, SLOT_TOKENS
from vlmkit.config.objectives import method_of, wanted_by
from vlmkit.config.schema import Layout
from vlmkit.job.job import Job
from vlmkit.planning.blocks import (
    BlockUse,
    Holder,
    adapter_matrices,
    holder_of,
    is_trained,
    planned_backend,
    skips_unread_rows,
    weight_bytes,
)
from vlmkit.specs.costs import Held, TensorSizes, Work
from vlmkit.specs.layers import Attention, Experts
from vlmkit.specs.stack import Layer
from vlmkit.weights.table import EMBEDDING_KEY, OUTPUT_KEY, Weight, four_bit_bytes

GRADIENT_BYTES = 4
_MOMENT_BYTES = 8
_MASTER_BYTES = 4
_PARAMETER_ALIGNMENT = 64  # Entries, as are the next three.
_BUCKET_ALIGNMENT = 128
_LEAST_BUCKET = 40_000_000
_BUCKET_PER_RANK = 1_000_000
_LOGIT_COPIES: dict[str | None, int] = {"dpo": 4, "grpo": 4, "distill": 7}  # Of a chunk, in fp32, in the backward pass.


class State(NamedTuple):
    parameters: float = 0
    gradients: float = 0
    optimizer: float = 0


def _optimizer_bytes(job: Job) -> int:
    """In fp32 a parameter is its own master, unless that lies on the host."""
    return _MOMENT_BYTES + _MASTER_BYTES * (job.config.train.precision != "fp32" or job.config.optim.offload)


def slices(holder: Holder, layout: Layout) -> int:
    if holder == "expert":
        return layout.ep * layout.etp
    return layout.tp if holder == "decoder" else layout.encoder_tp if holder == "tower" else 1


def replicas(holder: Holder, layout: Layout) -> int:
    """The ranks that add up a slice's gradients, and share out its optimizer state."""
    return layout.ranks_per_stage // (layout.ep * layout.etp if holder == "expert" else layout.tp)


def checkpoint_bytes(job: Job) -> int:
    """Each weight that is not borrowed once, and for those that train an fp32 master and two moments."""
    entries = sum(weight.size for key, weight in job.weights.items() if key not in job.borrowed)
    return entries * weight_bytes(job) + job.trainable_parameters * (_MASTER_BYTES + _MOMENT_BYTES)


def block_state(job: Job, use: BlockUse, layout: Layout) -> State:
    """Without the buffers' padding, which is a few kilobytes."""
    held = trained = updated = 0.0
    for holder, learns, entries in use.entries:
        own = entries / slices(holder, layout)
        held += own
        if learns:
            trained += own
            updated += own / replicas(holder, layout)
    return State(held * weight_bytes(job), trained * GRADIENT_BYTES, updated * _optimizer_bytes(job))


def second_model_bytes(job: Job, layout: Layout) -> float:
    """The weights of a teacher or a reference, as an even share for each pipeline stage."""
    if not job.second:
        return 0
    held = sum(weight.size / slices(holder_of(weight), layout) for weight in job.second.weights.values())
    return held * weight_bytes(job) / layout.stages


def rollout_bytes(job: Job, layout: Layout, sample_tokens: float, on_cpu: bool) -> float:
    """The cache of a full set of slots, which is gone before the training pass."""
    if not (room := wanted_by(job.config).room):
        return 0
    answers = job.config.objective.get("num_generations", 1)
    slots, each = ROLLOUT_SLOTS["cpu" if on_cpu else "cuda"], max(0, sample_tokens - room) + room / answers
    tokens = max(answers * each, slots * min(each, SLOT_TOKENS))
    width = sum(
        2 * layer.mixer.kv_heads * layer.mixer.head_dim
        for layer in job.architecture.decoder.stack
        if isinstance(layer.mixer, Attention)
    )
    return tokens * width * weight_bytes(job) / layout.sequence_shards / layout.stages


def exact_state(job: Job, layout: Layout, ordered: list[Weight] | None = None) -> list[State]:
    """Return the bytes on the fullest rank of each pipeline stage."""
    chunks = weights_by_chunk(job, layout, ordered or in_module_order(job))
    return [_stage_state(job, layout, stage, chunks[stage :: layout.stages]) for stage in range(layout.stages)]


def weights_by_chunk(job: Job, layout: Layout, ordered: list[Weight]) -> list[list[Weight]]:
    chunk_of = [chunk for chunk, count in enumerate(layout.stage_layers) for _ in range(count)]
    chunks: list[list[Weight]] = [[] for _ in layout.stage_layers]
    for weight in ordered:
        chunks[0 if weight.layer is None else chunk_of[weight.layer]].append(weight)
    if job.architecture.decoder.tied and len(chunks) > 1:
        chunks[-1].append(job.weights[EMBEDDING_KEY])
    return chunks


def in_module_order(job: Job) -> list[Weight]:
    """Return the weights in the order of the model's parameters, which decides where DDP's buckets end."""
    adapters, ordered = adapter_matrices(job), list[Weight]()
    for block in job.architecture.blocks:
        weights = sorted(block.weights, key=lambda weight: weight.order)
        for _, module in itertools.groupby(weights, lambda weight: weight.module):
            own = list(module)
            ordered += [*own, *(matrix for weight in own for matrix in adapters[weight.key])]
    return ordered


def _stage_state(job: Job, layout: Layout, stage: int, chunks: list[list[Weight]]) -> State:
    apart = layout.ep > 1 or layout.etp != layout.tp  # Whether the experts have buffers of their own.
    overlaps = job.config.parallel.overlap and layout.dp * layout.cp > 1
    limit = max(_LEAST_BUCKET, _BUCKET_PER_RANK * layout.dp) if overlaps and stage == 0 else math.inf
    is_shared = job.architecture.decoder.tied and len(layout.stage_layers) > 1
    frozen = buffered = packed = 0
    updated = [0] * layout.ranks_per_stage
    for weights in chunks:
        buffers: dict[Holder, list[tuple[int, bool]]] = defaultdict(list)
        for weight in reversed(weights):
            holder = holder_of(weight)
            is_vocabulary = weight.key in (EMBEDDING_KEY, OUTPUT_KEY)
            whole = layout.padded(weight.shape[0]) * weight.shape[1] if is_vocabulary else weight.size
            entries = whole // slices(holder, layout)
            if is_trained(job, weight.key):
                alone = is_shared and weight.key == EMBEDDING_KEY
                buffers["expert" if apart and holder == "expert" else "whole"].append((entries, alone))
            elif weight.key in job.quantized:
                experts = layout.ep if holder == "expert" else 1
                packed += four_bit_bytes(weight, slices(holder, layout) // experts, experts)
            else:
                frozen += entries
        for holder, parameters in buffers.items():
            ranks = replicas(holder, layout)
            length, padding = _buffer(parameters, ranks, limit)
            buffered += length
            stride = layout.ranks_per_stage // ranks
            updated = [count + length // ranks - padding[rank // stride] for rank, count in enumerate(updated)]
    return State(
        (frozen + buffered) * weight_bytes(job) + packed,
        buffered * GRADIENT_BYTES,
        max(updated) * _optimizer_bytes(job),
    )


def _buffer(parameters: list[tuple[int, bool]], ranks: int, limit: float) -> tuple[int, Counter[int]]:
    """Return a buffer's entries, and those that are padding in each rank's share of its buckets."""
    length, padding = 0, Counter[int]()
    for bucket in _buckets(parameters, limit):
        gaps, end = [], 0
        for entries in bucket:
            gaps.append((end, start := _rounded_up(end, _PARAMETER_ALIGNMENT)))
            end = start + entries
        size = _rounded_up(end, math.lcm(ranks, _BUCKET_ALIGNMENT))
        length, share = length + size, size // ranks
        for start, stop in (*gaps, (end, size)):
            for rank in range(start // share, -(-stop // share)) if stop > start else ():
                padding[rank] += min(stop, (rank + 1) * share) - max(start, rank * share)
    return length, padding


def _buckets(parameters: list[tuple[int, bool]], limit: float) -> Iterator[list[int]]:
    """Each parameter is its entries, and whether it needs a bucket to itself."""
    bucket: list[int] = []
    end = 0
    for entries, alone in parameters:
        if alone and bucket:
            yield bucket
            bucket, end = [], 0
        bucket.append(entries)
        end = _rounded_up(end, _PARAMETER_ALIGNMENT) + entries
        if alone or end >= limit:
            yield bucket
            bucket, end = [], 0
    if bucket:
        yield bucket


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Activations:
    def __init__(self, job: Job, work: Work, layout: Layout, recompute: str, on_cpu: bool) -> None:
        self.job, self.work, self.layout, self.recompute, self.on_cpu = job, work, layout, recompute, on_cpu
        architecture, model, self._size = job.architecture, job.config.model, weight_bytes(job)
        under_te = planned_backend(job) == "te"
        self._decoder = TensorSizes(
            work=work,
            layout=layout,
            entry=self._size,
            skips=skips_unread_rows(job, layout),
            under_te=under_te,
            te_experts=under_te and not job.adapters,
            adapter_dropout=job.config.peft.dropout > 0,
            expert_padding=(model.capacity_factor or 1) if model.pad_to_capacity else 1,
            rows="tokens",
            width=architecture.decoder.hidden,
            tp=layout.tp,
            sp=layout.sp,
        )
        width = architecture.tower.encoder.hidden
        self._tower = replace(self._decoder, rows="patches", width=width, tp=layout.encoder_tp, sp=True)

    def of(self, use: BlockUse) -> Held:
        if use.layer:
            return self._layer(use, use.layer, self._tower if use.place == "tower" else self._decoder)
        if use.place == "head":
            return self._head(use)
        if use.place == "embedding":
            return self._embedding(use)
        if use.place == "patches":
            return Held(2 * self._tower.stream if use.backward else 0, 8 * self._tower.stream)
        inputs = [(self._tower.shard(product.rows, product.inputs), product.backward) for product in use.products]
        return Held(sum(size for size, is_kept in inputs if is_kept), sum(size for size, _ in inputs))

    def message(self) -> float:
        """What goes from one pipeline chunk to the next."""
        features = self.work.images.features if self.job.architecture.decoder.cross_layers else 0
        return self._decoder.stream * (1 + features / self.work.tokens) + self._carried()

    def _carried(self) -> float:
        """The most that travels beside the stream."""
        decoder = self.job.architecture.decoder
        width = max(decoder.carried_width(layer, self.layout) for layer in (0, decoder.layers - 1))
        return self._decoder.stream * width / decoder.hidden

    def inputs(self) -> float:
        """A micro-batch's pixels and rotary tables, which each rank holds whole."""
        tower, decoder = self.job.architecture.tower, self.job.architecture.decoder
        per_patch = tower.patch_values * self._size + (4 * tower.encoder.head_dim if tower.encoder.rotary else 0)
        return self.work.images.patches * per_patch + 4 * self.work.tokens * decoder.head_dim

    def _layer(self, use: BlockUse, layer: Layer, sizes: TensorSizes) -> Held:
        mixer, mlp = (sublayer.held(products, sizes) for sublayer, products in layer.with_products(use.products))
        mixer = mixer._replace(saved=mixer.saved + layer.kept_between(use.products, sizes))
        stream, working = sizes.stream, max(mixer.working - mlp.saved, mlp.working) + self._weight_gradient(use, sizes)
        working += (dense := self._dequantized(use, sizes))
        if not use.backward:
            return Held(0, 2 * stream + max(mixer.working, mlp.working) + dense)
        if self.recompute == "full":
            return Held(stream, mixer.saved + mlp.saved + stream + working)
        if self.recompute == "selective":
            # It starts from the norm's output, which Transformer Engine keeps unless it is fused with a linear.
            is_apart = sizes.under_te and (self.job.adapters or isinstance(layer.mlp, Experts))
            return Held(mixer.saved + stream * (2 if is_apart else 1), stream + mlp.saved + working)
        return Held(mixer.saved + stream + mlp.saved, working)

    def _dequantized(self, use: BlockUse, sizes: TensorSizes) -> float:
        """The largest of the layer's weights in 4 bits, while a product needs it in full."""
        experts = self.layout.ep * self.layout.etp
        entries = (
            each.matrices * each.inputs * each.outputs / (experts if each.routes else sizes.tp) for each in use.products
        )
        return max(entries) * self._size if self.job.quantized else 0

    def _weight_gradient(self, use: BlockUse, sizes: TensorSizes) -> float:
        """The largest that a product makes before it is added into the buffer."""
        largest = 0.0
        for product in (product for product in use.products if product.trains):
            slices = self.layout.ep * self.layout.etp if product.routes else sizes.tp
            is_in_place = not (self.on_cpu or product.routes or sizes.under_te or sizes.tp > 1)
            largest = max(largest, 0 if is_in_place else product.matrices * product.inputs * product.outputs / slices)
        return 0 if self._size == 4 and self.on_cpu else largest * self._size

    def _embedding(self, use: BlockUse) -> Held:
        """On a GPU, or split, its gradient is made whole before it is added into the buffer."""
        job = self.job
        weights = next(block.weights for block in job.architecture.blocks if block.place == "embedding")
        table = max((each.size for each in weights if each.split and is_trained(job, each.key)), default=0)
        made = 0 if self.on_cpu and self.layout.tp == 1 else table / self.layout.tp * self._size
        # What is carried is kept as it is first made, and again each time that shared keys join it.
        return Held((2 + use.backward) * self._carried(), made + 3 * self._carried())

    def _head(self, use: BlockUse) -> Held:
        (output,), size, layout, stream = use.products, self._size, self.layout, self._decoder.stream
        # One context rank may hold a whole answer.
        rows, vocabulary = min(self.work.supervised, self.work.tokens / layout.cp), output.outputs / layout.tp
        chunk = max(LOSS_CHUNK_ROWS * vocabulary, LOSS_CHUNK_ENTRIES["cpu" if self.on_cpu else "cuda"])
        chunk = min(rows * vocabulary, chunk)
        logits = chunk * (4 + size if size < 4 else 4)
        logits += 4 * chunk if self.job.architecture.decoder.logit_cap else 0  # The cap's slope.
        logits = max(logits, chunk * self.layout.tp * 4 * _LOGIT_COPIES.get(method_of(self.job.config), 0))
        is_in_place = not self.job.config.objective and (size == 4 or not self.on_cpu)
        of_weight = 0 if is_in_place else vocabulary * output.inputs
        gradients = (rows * (1 + output.passes) * output.inputs + of_weight * output.trains) * size
        return Held(stream if use.backward else 0, stream + logits + gradients)
