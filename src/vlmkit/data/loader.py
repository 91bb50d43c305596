"""Load one rank's share of each step.

A step's counts and shapes must be known before it runs, so its text comes first, whole, with outlines for the images.
The images then follow one micro-batch at a time.
"""

import contextlib
import functools
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vlmkit.data.batch import PackedBatch, Patches
from vlmkit.data.conversation import Conversation, SampleError
from vlmkit.data.corpus import Corpus
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.encoding.visuals import Visual, key_of
from vlmkit.data.order import Cursor, Row, RowPlan, deal
from vlmkit.data.parcels import made_ahead
from vlmkit.data.pools import MOST_PATCHES, Costs, Hand, has_room, pool_time, pooled
from vlmkit.data.repeats import Use, distinct, spans
from vlmkit.data.tower_input import Failures, ImageReader, ImageStream, Order, SharedImages, Sharing, Span, TowerInput
from vlmkit.data.workers import check_room_for

Rows = list[Row]  # A micro-batch's.
Round = list[Rows]  # The micro-batches that the ranks of a pool run at one time.
_LEAST_GAIN, _STEPS_TO_JUDGE_BY = 1.1, 10
_KEY_THREADS = 8  # Of the text's worker, which would otherwise wait for one file after another.


@dataclass(frozen=True)
class Share:
    """How a step's rows reach this rank."""

    global_batch: int
    micro_batch: int
    rank: int = 0
    ranks: int = 1
    micro_batch_multiple: int = 1
    costs: Costs | None = None  # Of each sample; without them, its length stands in.
    patch_shards: range | None = None  # Those of a micro-batch's patches that it takes, if not all.
    pool: int = 1  # So many consecutive ranks share their towers' work.

    @property
    def mates(self) -> range:
        """The ranks of the pool, counted from this one."""
        return range(-(self.rank % self.pool), self.pool - self.rank % self.pool)

    def of(self, rows: list[Row], corpus: Corpus) -> list[Round]:
        """Collectives must match, so all ranks get as many micro-batches, some empty in a short step."""
        hands = self.hands(rows) if self.costs else deal(rows, corpus.lengths, self.ranks)
        rounds = math.ceil(len(rows) / (self.ranks * self.micro_batch * self.micro_batch_multiple))
        starts = range(0, rounds * self.micro_batch_multiple * self.micro_batch, self.micro_batch)
        whole = ([hands[self.rank + mate][at : at + self.micro_batch] for mate in self.mates] for at in starts)
        return [_without(each, corpus.lost) for each in whole]

    def hands(self, rows: list[Row]) -> list[Hand]:
        """Return each rank's rows."""
        assert self.costs
        hands = deal(rows, self._whole_costs, self.ranks)
        return pooled(hands, self.costs, self.pool) if 1 < self.pool < self.ranks else hands

    @functools.cached_property
    def _whole_costs(self) -> np.ndarray:
        assert self.costs
        return self.costs.tower + self.costs.decoder

    def with_pool_that_repays(self, size: int, plan: RowPlan) -> "Share":
        """A pool's ranks trade heads in each layer of the tower, which a few percent would not make up for."""
        steps = [rows for rows, _ in itertools.islice(plan.steps(Cursor(), self.global_batch), _STEPS_TO_JUDGE_BY)]
        wider = replace(self, pool=size)
        return wider if _LEAST_GAIN * sum(map(wider._time, steps)) < sum(map(self._time, steps)) else self

    def _time(self, rows: list[Row]) -> float:
        assert self.costs
        pools = itertools.batched(self.hands(rows), self.pool)
        return max(pool_time(hands, self.costs, self.micro_batch) for hands in pools)


def _without(round_: Round, numbers: Collection[int]) -> Round:
    return [[[number for number in row if number not in numbers] for row in rows] for rows in round_]


class _Text(NamedTuple):
    outline: PackedBatch
    sources: list[str]
    numbers: list[int]
    failures: Failures
    uses: list[Use]  # Of the outline's images.
    pooled: list[list[Use]]  # Of each rank of the pool. They count samples whose text fails, as the others cannot tell.


_Keys = Callable[[list[Visual]], Iterator[str]]


class _Reader:
    """The work that is done in the workers, if there are any."""

    def __init__(self, corpus: Corpus, encoder: ChatTaskEncoder, share: Share, sharing: Sharing | None) -> None:
        self.corpus, self.encoder, self.mates = corpus, encoder, share.mates
        shards = range(encoder.form.shards) if share.patch_shards is None else share.patch_shards
        self.sharing = sharing if shards else None
        self.images = ImageReader(self.sample, encoder, shards, sharing.store if sharing else None)
        self._readers: dict[int, Any] = {}  # By process, since forked workers would share a file position.

    def texts(self, rounds: list[Round], mapping: Callable[..., Iterator[str]] = map) -> list[_Text]:
        key = functools.partial(key_of, known={})
        return [self.text(each, functools.partial(mapping, key)) for each in rounds]

    def texts_with_threads(self, rounds: list[Round]) -> list[_Text]:
        with ThreadPoolExecutor(_KEY_THREADS) as threads:
            return self.texts(rounds, threads.map)

    def text(self, round_: Round, keys_of: _Keys) -> _Text:
        samples = [{number: self.sample(number) for row in rows for number in row} for rows in round_]
        of_ranks = [self._uses(rows, own, keys_of) for rows, own in zip(round_, samples, strict=True)]
        place = self.mates.index(0)
        encoded: list[list[Any]] = [[] for _ in round_[place]]
        sources, failures = [], {}
        for row, own in zip(round_[place], encoded, strict=True):
            for number, sample in zip(row, map(samples[place].__getitem__, row), strict=True):
                try:
                    own.append(self.encoder.outline_sample(sample))
                    sources.append(sample.source)
                except SampleError as error:
                    failures[number] = sample.problem(error)
        uses = [use for use in of_ranks[place] if use.sample not in failures]
        numbers = [number for row in round_[place] for number in row if number not in failures]
        return _Text(self.encoder.batch(encoded), sources, numbers, failures, uses, of_ranks)

    def orders(self, texts: list[_Text]) -> list[tuple[Order, range]]:
        """Return what each micro-batch loads, and the span that it is part of, which may be empty."""
        orders = [(Order(text.uses), range(0)) for text in texts]
        if not self.sharing:
            return orders
        pool, counted = self.mates, self.sharing.most_patches
        patches = [[sum(use.patches for use in uses) for uses in text.pooled] for text in texts]
        # No more is held than the heaviest micro-batch would take alone, or than the planner has counted.
        most = max(counted, *map(max, patches))
        if len(pool) > 1 and has_room(patches, counted):
            most *= MOST_PATCHES * len(pool)
        else:
            pool = range(1)
        of_ranks = [[text.pooled[self.mates.index(mate)] for mate in pool] for text in texts]
        rounds = [[use for uses in each for use in uses] for each in of_ranks]
        for span in spans(rounds, most if self.sharing.keeps_order else 0):
            uses = [use for place in span for use in rounds[place]]
            if self.sharing.store or len(pool) > 1 or len(distinct(uses)) < len(uses):
                shown = zip(*(of_ranks[place] for place in span), strict=True)
                first = Order(uses, pool, [{use.key for each in own for use in each} for own in shown])
                for place in filter(rounds.__getitem__, span):
                    orders[place] = first if place == span.start else Order(), span
        return orders

    def _uses(self, rows: Rows, samples: dict[int, Conversation], keys_of: _Keys) -> list[Use]:
        found: list[tuple[int, int, Visual]] = []
        for number in (number for row in rows for number in row):
            with contextlib.suppress(SampleError):  # Its text fails too, and says why.
                found += [(number, *each) for each in enumerate(self.encoder.visuals(samples[number]))]
        keys = keys_of([visual for _, _, visual in found]) if self.sharing else itertools.repeat("")
        sizes = (self.encoder.size_of(visual) for _, _, visual in found)
        return [Use(key, *each[:2], *size) for each, key, size in zip(found, keys, sizes, strict=False)]

    def sample(self, number: int) -> Conversation:
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = self.corpus.reader()
        return self.encoder.cook_crude_sample(self._readers[os.getpid()][number], self.encoder.cookers[0], {})


@dataclass
class StepBatch:
    """One optimizer step."""

    numbers: list[int]  # Of its samples, on all ranks.
    cursor: Cursor  # After it.
    _rounds: list[Round]
    _texts: list[_Text]
    _reader: _Reader
    _stream: ImageStream
    _first_place: int
    failures: Failures = field(default_factory=dict)  # Those that this rank has met so far.

    def __post_init__(self) -> None:
        self.failures.update(each for text in self._texts for each in text.failures.items())

    @property
    def outlines(self) -> list[PackedBatch]:
        """This rank's micro-batches. Each loads its images when it is asked to."""
        batches, first = [], self._first_place
        load: Callable[[torch.device], Patches]
        orders = self._reader.orders(self._texts)
        for place, (text, (order, span)) in enumerate(zip(self._texts, orders, strict=True), first):
            if order.pool:
                shared = Span(self._stream, range(place, place + len(span)), order, self.failures)
            if span:
                load = SharedImages(shared, place, text.uses)
            else:
                load = functools.partial(self._stream.load, place, text.uses, self.failures)
            batches.append(replace(text.outline, images=replace(text.outline.images, load=load)))
        return batches

    @property
    def micro_batches(self) -> list[PackedBatch]:
        """The same with all their images, decoded here and now."""
        reader, host = self._reader.images, torch.device("cpu")
        made = (reader.each_use(text.uses, range(reader.encoder.form.shards)) for text in self._texts)
        return [replace(text.outline, images=reader.on_device(next(made), host)) for text in self._texts]

    @property
    def sources(self) -> list[str]:
        """The "file:line" of each sample in the micro-batches."""
        return [source for text in self._texts for source in text.sources]

    @property
    def own_numbers(self) -> list[int]:
        """The number of each sample in the micro-batches."""
        return [number for text in self._texts for number in text.numbers]

    @property
    def corpus(self) -> Corpus:
        return self._reader.corpus

    def conversations(self) -> list[list[list[tuple[int, Conversation]]]]:
        """This rank's samples with their numbers, by micro-batch and row."""
        place, read = self._reader.mates.index(0), self._reader.sample
        return [[[(number, read(number)) for number in row] for row in round_[place]] for round_ in self._rounds]

    def keep_images(self) -> None:
        """Have its images decoded once, however often they are loaded. They are held as bytes until the next step."""
        self._stream.kept = {}

    def fail(self, number: int, error: SampleError) -> None:
        self.failures[number] = self._reader.sample(number).problem(error)

    def leave_out(self, numbers: Collection[int]) -> None:
        for number in self.failures.keys() & numbers:
            del self.failures[number]
        for place, round_ in enumerate(self._rounds):
            if (kept := _without(round_, numbers)) != round_:
                self._rounds[place], self._texts[place] = kept, self._reader.texts([kept])[0]


@dataclass
class StepLoader:
    """Yields `steps` batches from `start` on."""

    corpus: Corpus
    encoder: ChatTaskEncoder
    plan: RowPlan
    share: Share
    workers: int = 0
    pin_memory: bool = False
    sharing: Sharing | None = None  # With none, each use of an image goes through the tower.
    start: Cursor = field(default_factory=Cursor)
    steps: int | None = None
    stops: ExitStack = field(default_factory=ExitStack)  # Closing it ends the workers, which outlast the last step.

    def __iter__(self) -> Iterator[StepBatch]:
        self.stops.close()
        reader = _Reader(self.corpus, self.encoder, self.share, self.sharing)
        if reader.images.store:
            self.stops.callback(reader.images.store.wait)
        decoders = self.workers if reader.images.shards else 0
        planned = itertools.islice(self.plan.steps(self.start, self.share.global_batch), self.steps)
        steps, for_text = itertools.tee((self.share.of(rows, self.corpus), rows, cursor) for rows, cursor in planned)
        hands = (rounds for rounds, _, _ in for_text)
        texts: Iterator[list[_Text]] = map(reader.texts, hands)
        images: Iterator[tuple[Order, TowerInput]] = iter(())
        if self.workers:
            check_room_for(1 + decoders)
            texts = made_ahead(reader.texts_with_threads, hands, 1, self.pin_memory, self.stops)
        if decoders:
            texts, for_images = _forked(texts)
            orders = (order for each in for_images for order, _ in reader.orders(each))
            images = made_ahead(
                lambda order: (order, reader.images.read(order)), orders, decoders, self.pin_memory, self.stops
            )
        stream, place = ImageStream(reader.images, images), 0
        for text, (rounds, rows, cursor) in zip(texts, steps, strict=True):
            numbers = [number for row in rows for number in row]
            yield StepBatch(numbers, cursor, list(rounds), list(text), reader, stream, place)
            place += len(rounds)


def _forked[T](items: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """As `itertools.tee`, which would keep dozens of steps' text after both sides have had them."""
    waiting: tuple[deque[T], deque[T]] = deque(), deque()

    def side(own: deque[T], other: deque[T]) -> Iterator[T]:
        while True:
            while own:
                yield own.popleft()
            if (item := next(items, None)) is None:
                return
            other.append(item)
            yield item

    return side(*waiting), side(*reversed(waiting))
