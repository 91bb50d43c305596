"""Decode the images that a pass of the tower takes: as bytes, and only those that this rank's shard touches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from vlmkit.data.batch import UNSUPERVISED, EncodedSample, PackedBatch, Patches
from vlmkit.data.conversation import Conversation, Problem, SampleError
from vlmkit.data.encoding.pixels import PixelRun, with_pixels
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.encoding.visuals import key_of
from vlmkit.data.feature_store import FeatureStore
from vlmkit.data.repeats import Use, distinct

Failures = dict[int, Problem]  # By the sample's number.


@dataclass(frozen=True)
class Sharing:
    """How far one pass of the tower may serve several uses of an image."""

    most_patches: float = 0  # That the planner has counted for a micro-batch.
    keeps_order: bool = True  # Whether the micro-batches run as they come, so that one may serve a later one.
    store: FeatureStore | None = None


class Order(NamedTuple):
    """What to load in a micro-batch's turn."""

    uses: Sequence[Use] = ()
    # With none, each use is loaded in its place. Otherwise these data-parallel ranks, counted from this one, together
    # encode each image once, and none that the store has.
    pool: range = range(0)
    wanted: Sequence[set[str]] = ()  # The keys that each of them shows.


class TowerInput(NamedTuple):
    batch: PackedBatch  # Its images lack their pixels.
    held: list[Use]  # What they are, in their order.
    decoded: dict[Use, list[PixelRun]]
    stored: dict[str, torch.Tensor]  # The features of the rest.
    failures: Failures  # Those images stay blank.
    is_sound: bool  # Whether the pixels are those that the keys stand for.


class ImageReader:
    def __init__(
        self, sample: Callable[[int], Conversation], encoder: ChatTaskEncoder, shards: range, store: FeatureStore | None
    ) -> None:
        """`shards` are this rank's of a micro-batch."""
        self._sample, self.encoder, self.shards, self.store = sample, encoder, shards, store

    def read(self, order: Order) -> TowerInput:
        if not order.pool:
            return self.each_use(order.uses, self.shards)
        found = {use.key: self.store.read(use.key) for use in distinct(order.uses)} if self.store else {}
        return self.lacking(order, {key: rows for key, rows in found.items() if rows is not None}, {})

    def each_use(self, uses: Sequence[Use], shards: range) -> TowerInput:
        return self._input(self.encoder, list(uses), shards, {})

    def lacking(
        self, order: Order, stored: dict[str, torch.Tensor], decoded: Mapping[Use, list[PixelRun]]
    ) -> TowerInput:
        """Each image once, but for those that are `stored`. What has been `decoded` is not decoded again."""
        held = [use for use in distinct(order.uses) if use.key not in stored]
        encoder, each = copy.copy(self.encoder), self.encoder.form.shards
        encoder.form, first = replace(encoder.form, shards=each * len(order.pool)), each * order.pool.index(0)
        made = self._input(encoder, held, range(first + self.shards.start, first + self.shards.stop), decoded)
        if made.failures:  # Each sample that shows a bad image is named, with its own name for the image.
            suspects = {use.key for use in held if use.sample in made.failures}
            others = [use for use in order.uses if use.key in suspects and use.sample not in made.failures]
            made.failures.update(self.each_use(others, range(self.encoder.form.shards)).failures)
        return made._replace(stored=stored)

    def on_device(self, made: TowerInput, device: torch.device) -> Patches:
        starts = itertools.accumulate((use.patches for use in made.held), initial=0)
        runs = [run.moved(at) for use, at in zip(made.held, starts, strict=False) for run in made.decoded.get(use, ())]
        return with_pixels(made.batch.images, runs, self.encoder.patch_values, device)

    def _input(
        self, encoder: ChatTaskEncoder, held: list[Use], shards: range, known: Mapping[Use, list[PixelRun]]
    ) -> TowerInput:
        samples = {number: self._sample(number) for number in {use.sample for use in held}}
        of_sample = {number: list(encoder.visuals(sample)) for number, sample in samples.items()}
        visuals = [of_sample[use.sample][use.place] for use in held]
        batch = images_alone(encoder, [encoder.patches_of(visual) for visual in visuals])
        shard = len(batch.images.pixels) // encoder.form.shards
        bounds = itertools.pairwise(itertools.accumulate((use.patches for use in held), initial=0))
        decoded, failures = {}, {}
        for use, visual, (start, stop) in zip(held, visuals, bounds, strict=True):
            try:
                if start < shards.stop * shard and shards.start * shard < stop:
                    decoded[use] = known.get(use) or visual.decode()
            except SampleError as error:
                failures[use.sample] = samples[use.sample].problem(error)
        # A file may have been replaced since its key was taken.
        keys = (key_of(visual) == use.key for use, visual in zip(held, visuals, strict=True) if use in decoded)
        return TowerInput(batch, held, decoded, {}, failures, bool(self.store) and not failures and all(keys))


def images_alone(encoder: ChatTaskEncoder, visuals: Sequence[Sequence[Patches]]) -> PackedBatch:
    """Return a batch in the family's form that has no text, for the tower."""
    axes, samples = encoder.blank_sample().positions.shape[1], []
    for patches in visuals:
        tokens = np.full(sum(each.features for each in patches), encoder.feature_id)
        labels, positions = np.full(len(tokens), UNSUPERVISED), np.zeros((len(tokens), axes), np.int64)
        samples.append(EncodedSample(tokens, labels, positions, tuple(patches)))
    return encoder.batch([samples])


class ImageStream:
    """The workers' results, in the order of the micro-batches. Any other that is asked for is made on the spot."""

    def __init__(self, reader: ImageReader, ahead: Iterator[tuple[Order, TowerInput]]) -> None:
        self.reader, self._ahead, self._drawn = reader, ahead, 0
        self.kept: dict[int, tuple[Order, TowerInput]] | None = None  # By place, if a step takes each twice.

    def take(self, place: int, order: Order, failures: Failures) -> TowerInput:
        """`place` counts the micro-batches of all steps."""
        made = next(itertools.islice(self._ahead, place - self._drawn, None), None) if place >= self._drawn else None
        self._drawn = max(self._drawn, place + 1)
        made = made or (self.kept or {}).get(place)
        taken = made[1] if made and made[0] == order else self.reader.read(order)
        if self.kept is not None:
            self.kept[place] = order, taken
        failures.update(taken.failures)
        return taken

    def load(self, place: int, uses: Sequence[Use], failures: Failures, device: torch.device) -> Patches:
        return self.reader.on_device(self.take(place, Order(uses), failures), device)


@dataclass
class Span:
    """Micro-batches that share a pass of the tower, which runs in the first one's turn."""

    stream: ImageStream
    places: range
    order: Order
    failures: Failures


@dataclass(frozen=True)
class SharedImages:
    """The `load` of a micro-batch in a span. The engine does not call it, but takes the span's features."""

    span: Span
    place: int
    uses: list[Use]

    def __call__(self, device: torch.device) -> Patches:
        return self.span.stream.load(self.place, self.uses, self.span.failures, device)
