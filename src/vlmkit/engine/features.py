"""Give micro-batches the features of images that they share, that a pool of ranks encodes, or that the cache holds.

The tower runs once for a span of micro-batches, in the first one's turn. If it trains, the earlier ones add up their
gradients of its output, and the last one's backward pass takes the sum through it.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from vlmkit.data.batch import PackedBatch
from vlmkit.data.repeats import Use, distinct
from vlmkit.data.tower_input import SharedImages, Span, TowerInput
from vlmkit.engine.feature_rows import on_all, rows_of, with_rows
from vlmkit.engine.ranks import patience
from vlmkit.job.job import Job
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.layers import trains
from vlmkit.nn.rows import copied_rows
from vlmkit.parallel.groups import Grid, pool_grid
from vlmkit.parallel.sequence import own_shard
from vlmkit.planning.layout import tower_pool
from vlmkit.specs.costs import ImageWork


class _SpanRows:
    """The features of the images that this rank's micro-batches of a span show."""

    def __init__(self, stored: dict[str, torch.Tensor], fresh: torch.Tensor | None, sizes: dict[str, int]) -> None:
        self._stored, self._fresh, self._sizes = stored, fresh, sizes
        self._stand_in = None if fresh is None else fresh.detach().requires_grad_(fresh.requires_grad)

    def of(self, uses: Sequence[Use], is_last: bool) -> torch.Tensor:
        pieces, nothing = self._stored, [rows[:0] for rows in itertools.islice(self._stored.values(), 1)]
        if self._fresh is not None and (stand_in := self._stand_in) is not None:
            if is_last and stand_in.requires_grad:
                self._fresh.register_hook(lambda own: own if stand_in.grad is None else own + stand_in.grad)
            # The empty piece ties even a micro-batch of text to the tower, whose other ranks wait for its gradient.
            *fresh, empty = (self._fresh if is_last else stand_in).split([*self._sizes.values(), 0])
            pieces, nothing = pieces | dict(zip(self._sizes, fresh, strict=True)), [empty]
        return torch.cat([*(pieces[use.key] for use in uses), *nothing])


class ImageFeatures:
    """All ranks build it together. Only the first stage's is asked."""

    def __init__(self, job: Job, model: VisionLanguageModel) -> None:
        self._model, self._grid, self._tower = model, model.grid, job.architecture.tower
        self._by_patch = bool(job.architecture.decoder.cross_layers)  # Whether each patch is a feature.
        size = tower_pool(job.config, job.architecture, job.layout)
        self._pool_grid = pool_grid(model.grid, size, patience(job)) if size > 1 else model.grid
        self._rows: _SpanRows | None = None  # Of the span under way.
        self.spared: list[ImageWork] = []  # Its sum is what the micro-batches show, less what the tower did for them.

    def into(self, batch: PackedBatch) -> PackedBatch:
        """Return an outline with what the model needs of its images, on the device: their features, or their pixels."""
        shared, grid = batch.images.load, self._grid
        if not isinstance(shared, SharedImages):
            return batch.with_images(grid.device)
        span, is_last = shared.span, shared.place == shared.span.places[-1]
        projects_later = bool(span.stream.reader.store) and trains(self._model.projector)
        if shared.place == span.places.start:
            self._rows = self._encode(span, projects_later)
        assert self._rows
        rows = self._rows.of(shared.uses, is_last)
        if is_last:
            self._rows = None
        self._spare(batch, 1, projects_later)
        return with_rows(batch, rows, self._model, projects_later)

    def encoded(self, batch: PackedBatch) -> PackedBatch:
        """Return an outline with its images' features, on the host."""
        loaded = self.into(batch)
        if loaded.images.encoded is None and not len(batch.image_slots):
            return batch
        features = self._model.image_features(loaded.to(self._grid.device))
        return replace(batch, images=replace(batch.images, load=None, encoded=features.cpu()))

    def _encode(self, span: Span, projects_later: bool) -> _SpanRows:
        reader, order, device, tower = span.stream.reader, span.order, self._grid.device, self._model.vision_model
        made = _agreed(span, self._grid)
        stored = {key: rows.to(device, non_blocking=True) for key, rows in made.stored.items()}
        if not made.held:
            return _SpanRows(stored, None, {})
        batch, is_pooled = made.batch.to(device), len(order.pool) > 1
        self._spare(batch, -1 / len(order.pool), projects_later)
        with tower.pooled_over(self._pool_grid) if is_pooled else contextlib.nullcontext():
            output = tower(replace(batch, images=reader.on_device(made._replace(batch=batch), device)))
        shard = rows_of(output, self._model, self._tower, projects_later)

        sizes = {use.key: use.patches if self._by_patch else use.features for use in made.held}
        wanted = [np.repeat([key in keys for key in sizes], list(sizes.values())) for keys in order.wanted]
        rows = _fetched(shard, wanted, (self._pool_grid if is_pooled else self._grid).decoder.tp_cp)
        sizes = {key: size for key, size in sizes.items() if key in order.wanted[order.pool.index(0)]}
        writes = own_shard(self._grid).start == 0 or device.index == 0  # One on each node, which may have its own disk.
        if reader.store and on_all([made.is_sound], self._grid)[0] and writes:
            reader.store.write(dict(zip(sizes, rows.split(list(sizes.values())), strict=True)))
        return _SpanRows(stored, rows, sizes)

    def _spare(self, batch: PackedBatch, times: float, projects_later: bool) -> None:
        work = self._tower.batch_work(batch)
        # Cross-attention's keys are counted by the features too, and are made for each use.
        features = 0 if projects_later or self._by_patch else work.features
        self.spared.append(ImageWork(times * work.patches, times * features, times * work.tower_pairs))


def _fetched(shard: torch.Tensor, wanted: list[np.ndarray], group: dist.ProcessGroup) -> torch.Tensor:
    """Return the rows that this rank wants, of a sequence that the group holds in shards.

    `wanted` has a mask for each data-parallel rank in the group. It ends where the sequence's padding begins.
    """
    if group.size() == 1:
        return shard[: len(wanted[0])]
    masks = np.pad(wanted, ((0, 0), (0, len(shard) * group.size() - len(wanted[0]))))
    masks = masks.repeat(group.size() // len(wanted), axis=0).reshape(group.size(), group.size(), -1)  # To, from, row.
    sent, received = masks[:, group.rank()], masks[group.rank()]
    index = torch.from_numpy(sent.nonzero()[1].copy()).to(shard.device, non_blocking=True)
    counts = received.sum(axis=1).tolist(), sent.sum(axis=1).tolist()
    return tensor_parallel.all_to_all(group, copied_rows(shard, index), *counts)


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
    kept = itertools.compress(found.items(), on_all([rows is not None for rows in found.values()], grid))
    stored = {key: rows for key, rows in kept if rows is not None}
    if stored.keys() != made.stored.keys():
        made = reader.lacking(span.order, stored, made.decoded)
        span.failures.update(made.failures)
    return made
