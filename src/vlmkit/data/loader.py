"""Load one rank's share of each step.

A step's counts and shapes must be known before it runs, so its text comes first, whole, with outlines for the images.
The images then follow one micro-batch at a time, as bytes, and only those that this rank's part of the tower takes.
"""

import functools
import itertools
import math
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vlmkit.data.batch import PackedBatch, Patches, joined_images
from vlmkit.data.conversation import Conversation, Problem, SampleError
from vlmkit.data.corpus import Corpus
from vlmkit.data.encoding.pixels import PixelRun, with_pixels
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.order import Cursor, Row, RowPlan, deal
from vlmkit.data.parcels import made_ahead
from vlmkit.data.workers import check_room_for

Rows = list[Row]  # A micro-batch's.
Failures = dict[int, Problem]  # By the sample's number.


@dataclass(frozen=True)
class Share:
    """How a step's rows reach this rank."""

    global_batch: int
    micro_batch: int
    rank: int = 0
    ranks: int = 1
    micro_batch_multiple: int = 1
    costs: np.ndarray | None = None  # Of each sample; without them, its length stands in.
    patch_shards: range | None = None  # Those of a micro-batch's patches that it takes, if not all.

    def of(self, rows: list[Row], corpus: Corpus) -> list[Rows]:
        """Collectives must match, so all ranks get as many micro-batches, some empty in a short step."""
        hand = deal(rows, corpus.lengths if self.costs is None else self.costs, self.ranks)[self.rank]
        rounds = math.ceil(len(rows) / (self.ranks * self.micro_batch * self.micro_batch_multiple))
        starts = range(0, rounds * self.micro_batch_multiple * self.micro_batch, self.micro_batch)
        return [_without(hand[start : start + self.micro_batch], corpus.lost) for start in starts]


def _without(rows: Rows, numbers: Collection[int]) -> Rows:
    return [[number for number in row if number not in numbers] for row in rows]


class _Text(NamedTuple):
    outline: PackedBatch
    sources: list[str]
    failures: Failures


class _Images(NamedTuple):
    patches: Patches  # Without their pixels.
    runs: list[PixelRun]
    failures: Failures


class _Reader:
    """The work that is done in the workers, if there are any."""

    def __init__(self, corpus: Corpus, encoder: ChatTaskEncoder, patch_shards: range | None) -> None:
        self.corpus, self.encoder = corpus, encoder
        self.shards = range(encoder.form.shards) if patch_shards is None else patch_shards
        self._readers: dict[int, Any] = {}  # By process, since forked workers would share a file position.

    def texts(self, micro_batches: list[Rows]) -> list[_Text]:
        return list(map(self.text, micro_batches))

    def text(self, rows: Rows) -> _Text:
        encoded: list[list[Any]] = [[] for _ in rows]
        sources, failures = [], {}
        for row, own in zip(rows, encoded, strict=True):
            for number, sample in zip(row, map(self._sample, row), strict=True):
                try:
                    own.append(self.encoder.outline_sample(sample))
                    sources.append(sample.source)
                except SampleError as error:
                    failures[number] = sample.problem(error)
        return _Text(self.encoder.batch(encoded), sources, failures)

    def images(self, rows: Rows, shards: range) -> _Images:
        encoder, form = self.encoder, self.encoder.form
        samples = [(number, self._sample(number)) for row in rows for number in row]
        visuals = [(*each, visual) for each in samples for visual in encoder.visuals(each[1])]
        parts = [encoder.patches_of(visual) for _, _, visual in visuals]
        patches = joined_images([each for part in parts for each in part], encoder.blank_image(), form)
        shard = len(patches.pixels) // form.shards
        bounds = itertools.accumulate((sum(len(each.pixels) for each in part) for part in parts), initial=0)
        runs: list[PixelRun] = []
        failures = {}
        for (number, sample, visual), (start, stop) in zip(visuals, itertools.pairwise(bounds), strict=True):
            try:
                if start < shards.stop * shard and shards.start * shard < stop:
                    runs += (run.moved(start) for run in visual.decode())
            except SampleError as error:
                failures[number] = sample.problem(error)
        return _Images(patches, runs, failures)

    def _sample(self, number: int) -> Conversation:
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = self.corpus.reader()
        return self.encoder.cook_crude_sample(self._readers[os.getpid()][number], self.encoder.cookers[0], {})


class _ImageStream:
    """The workers' results, in the order of the micro-batches. Any other that is asked for is made on the spot."""

    def __init__(self, reader: _Reader, ahead: Iterator[tuple[Rows, _Images]]) -> None:
        self.reader, self._ahead, self._drawn = reader, ahead, 0

    def load(self, place: int, rows: Rows, failures: Failures, device: torch.device) -> Patches:
        """`place` counts the micro-batches of all steps. An image that fails stays blank, and joins `failures`."""
        made = next(itertools.islice(self._ahead, place - self._drawn, None), None) if place >= self._drawn else None
        self._drawn = max(self._drawn, place + 1)
        images = made[1] if made and made[0] == rows else self.reader.images(rows, self.reader.shards)
        failures.update(images.failures)
        return with_pixels(images.patches, images.runs, self.reader.encoder.patch_values, device)


@dataclass
class StepBatch:
    """One optimizer step."""

    numbers: list[int]  # Of its samples, on all ranks.
    cursor: Cursor  # After it.
    _hand: list[Rows]
    _texts: list[_Text]
    _stream: _ImageStream
    _first_place: int
    failures: Failures = field(default_factory=dict)  # Those that this rank has met so far.

    def __post_init__(self) -> None:
        self.failures.update(each for text in self._texts for each in text.failures.items())

    @property
    def outlines(self) -> list[PackedBatch]:
        """This rank's micro-batches. Each loads its images when it is asked to."""
        batches = []
        for place, (rows, (batch, _, failed)) in enumerate(
            zip(self._hand, self._texts, strict=True), self._first_place
        ):
            load = functools.partial(self._stream.load, place, _without(rows, failed), self.failures)
            batches.append(replace(batch, images=replace(batch.images, load=load)))
        return batches

    @property
    def micro_batches(self) -> list[PackedBatch]:
        """The same with all their images, decoded here and now."""
        reader, encoder, batches = self._stream.reader, self._stream.reader.encoder, []
        for rows, (batch, _, failed) in zip(self._hand, self._texts, strict=True):
            patches, runs, _ = reader.images(_without(rows, failed), range(encoder.form.shards))
            batches.append(replace(batch, images=with_pixels(patches, runs, encoder.patch_values, torch.device("cpu"))))
        return batches

    @property
    def sources(self) -> list[str]:
        """The "file:line" of each sample in the micro-batches."""
        return [source for text in self._texts for source in text.sources]

    def leave_out(self, numbers: Collection[int]) -> None:
        for number in self.failures.keys() & numbers:
            del self.failures[number]
        for place, rows in enumerate(self._hand):
            if (kept := _without(rows, numbers)) != rows:
                self._hand[place], self._texts[place] = kept, self._stream.reader.text(kept)


@dataclass
class StepLoader:
    """Yields `steps` batches from `start` on."""

    corpus: Corpus
    encoder: ChatTaskEncoder
    plan: RowPlan
    share: Share
    workers: int = 0
    pin_memory: bool = False
    start: Cursor = field(default_factory=Cursor)
    steps: int | None = None
    stops: ExitStack = field(default_factory=ExitStack)  # Closing it ends the workers, which outlast the last step.

    def __iter__(self) -> Iterator[StepBatch]:
        self.stops.close()
        reader = _Reader(self.corpus, self.encoder, self.share.patch_shards)
        decoders = self.workers if reader.shards else 0
        planned = itertools.islice(self.plan.steps(self.start, self.share.global_batch), self.steps)
        dealt = ((self.share.of(rows, self.corpus), rows, cursor) for rows, cursor in planned)
        steps, for_text, *for_images = itertools.tee(dealt, 3 if decoders else 2)
        hands = (hand for hand, _, _ in for_text)
        texts: Iterator[list[_Text]] = map(reader.texts, hands)
        images: Iterator[tuple[Rows, _Images]] = iter(())
        if self.workers:
            check_room_for(1 + decoders)
            texts = made_ahead(reader.texts, hands, 1, self.pin_memory, self.stops)
        if decoders:
            tasks = (rows for hand, _, _ in for_images[0] for rows in hand)
            images = made_ahead(
                lambda rows: (rows, reader.images(rows, reader.shards)), tasks, decoders, self.pin_memory, self.stops
            )
        stream, place = _ImageStream(reader, images), 0
        for text, (hand, rows, cursor) in zip(texts, steps, strict=True):
            yield StepBatch([number for row in rows for number in row], cursor, list(hand), text, stream, place)
            place += len(hand)
