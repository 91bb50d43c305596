"""Give micro-batches the features of images that they share with each other, or that the feature cache holds.

The tower runs once for a span of micro-batches, in the first one's turn. If it trains, the earlier ones add up their
gradients of its output, and the last one's backward pass takes the sum through it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from vlmkit.data.batch import PackedBatch
from vlmkit.data.repeats import Use, distinct
from vlmkit.data.tower_input import SharedImages, Span, TowerInput
from vlmkit.models.architecture import Architecture
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.layers import trains
from vlmkit.parallel.groups import Grid
from vlmkit.parallel.sequence import gather_shards, own_shard, take


def with_features(batch: PackedBatch, model: VisionLanguageModel, architecture: Architecture) -> PackedBatch:
    """Return an outline with what the model needs of its images, on the device: their features, or their pixels."""
    shared, grid = batch.images.load, model.grid
    if not isinstance(shared, SharedImages):
        return batch.with_images(grid.device)
    span, is_last = shared.span, shared.place == shared.span.places[-1]
    if shared.place == span.places.start:
        span.features = SpanFeatures(span, model, architecture)
    features = span.features.of(shared.uses, batch, is_last)
    if is_last:
        span.features = None
    return replace(batch, images=replace(batch.images, encoded=features))


class SpanFeatures:
    def __init__(self, span: Span, model: VisionLanguageModel, architecture: Architecture) -> None:
        reader, grid = span.stream.reader, model.grid
        self._model, self._by_patch = model, bool(architecture.decoder.cross_layers)
        self._projects_later = bool(reader.store) and trains(model.projector)
        made = _agreed(span, grid)
        self._stored = {key: rows.to(grid.device, non_blocking=True) for key, rows in made.stored.items()}
        self._held, self._output, self._stand_in = made.held, None, None
        if not made.held:
            return
        batch = made.batch.to(grid.device)
        output = model.vision_model(replace(batch, images=reader.on_device(made._replace(batch=batch), grid.device)))
        rows = _as_rows(output, architecture.tower.output_width) if self._projects_later else model.projected(output)
        self._output = gather_shards(rows, grid)
        self._stand_in = self._output.detach().requires_grad_(self._output.requires_grad)
        writes = own_shard(grid).start == 0 or grid.device.index == 0  # One on each node, which may have its own disk.
        if reader.store and _on_all([made.is_sound], grid)[0] and writes:
            reader.store.write(self._by_key(self._output)[0])

    def of(self, uses: Sequence[Use], batch: PackedBatch, is_last: bool) -> torch.Tensor:
        """Return what the model's `image_features` would."""
        pieces, nothing = self._stored, [rows[:0] for rows in itertools.islice(self._stored.values(), 1)]
        if self._output is not None and self._stand_in is not None:
            if is_last and (stand_in := self._stand_in).requires_grad:
                self._output.register_hook(lambda own: own if stand_in.grad is None else own + stand_in.grad)
            fresh, rest = self._by_key(self._output if is_last else self._stand_in)
            pieces, nothing = pieces | fresh, [rest[:0]]  # Other ranks wait for this one's backward pass.
        rows, grid = torch.cat([*(pieces[use.key] for use in uses), *nothing]), self._model.grid
        shards = grid.layout.sequence_shards
        length = len(batch.images.pixels) if self._by_patch else -(-max(len(rows), 1) // shards) * shards
        if length > len(rows):
            rows = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, length - len(rows)))
        own = take(rows, own_shard(grid), grid)
        if not self._projects_later:
            return own
        return self._model.projected(own if own.ndim == 2 else [level.contiguous() for level in own.unbind(1)])

    def _by_key(self, output: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Return each image's rows, and the padding."""
        sizes = [use.patches if self._by_patch else use.features for use in self._held]
        *pieces, rest = output.split([*sizes, len(output) - sum(sizes)])
        return {use.key: piece for use, piece in zip(self._held, pieces, strict=True)}, rest


def _as_rows(output: torch.Tensor | list[torch.Tensor], width: int) -> torch.Tensor:
    """One for each feature. A tower's list becomes an axis of levels."""
    if isinstance(output, torch.Tensor):
        return output.reshape(-1, width)
    return torch.stack([level.reshape(-1, width) for level in output], dim=1)


def _agreed(span: Span, grid: Grid) -> TowerInput:
    """A worker asked the store a while ago, and each rank's at another time. The ranks must encode the same images."""
    reader, uses = span.stream.reader, span.order.uses
    if reader.store:
        reader.store.wait()
    made = span.stream.take(span.places.start, span.order, span.failures)
    if not reader.store:
        return made
    found = {use.key: made.stored.get(use.key) for use in distinct(uses)}
    found |= {use.key: reader.store.read(use.key) for use in made.held}
    kept = itertools.compress(found.items(), _on_all([rows is not None for rows in found.values()], grid))
    stored = {key: rows for key, rows in kept if rows is not None}
    if stored.keys() != made.stored.keys():
        made = reader.lacking(uses, stored, made.decoded)
        span.failures.update(made.failures)
    return made


def _on_all(flags: list[bool], grid: Grid) -> list[bool]:
    """Which are true on all the ranks that share a micro-batch."""
    if grid.layout.sequence_shards == 1:
        return flags
    least = torch.tensor(flags, dtype=torch.int32, device=grid.device)
    dist.all_reduce(least, dist.ReduceOp.MIN, group=grid.decoder.tp_cp)
    return least.bool().tolist()
