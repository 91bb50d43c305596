"""Load one rank's share of each step, in worker processes."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from vlmkit.data.batch import EncodedSample, PackedBatch
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.corpus import Corpus
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.order import Cursor, Row, RowPlan, deal

_Hand = tuple[list[list[Row]], Cursor]  # A rank's rows by micro-batch, and the cursor after the step.


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[PackedBatch]
    cursor: Cursor
    problems: list[Problem]  # Samples that failed to load and are left out; `data.on_error` decides what follows.
    sources: list[str]  # The "file:line" of each sample in the micro-batches.

    def pin_memory(self) -> Self:
        return replace(self, micro_batches=[batch.map(torch.Tensor.pin_memory) for batch in self.micro_batches])


@dataclass(frozen=True)
class Share:
    """How a step's rows reach this rank."""

    global_batch: int
    micro_batch: int
    rank: int = 0
    ranks: int = 1
    micro_batch_multiple: int = 1
    costs: np.ndarray | None = None  # Of each sample; without them, its length stands in.

    def of(self, rows: list[Row], index: Corpus) -> list[list[Row]]:
        """Collectives must match, so all ranks get as many micro-batches, some empty in a short step."""
        hand = deal(rows, index.lengths if self.costs is None else self.costs, self.ranks)[self.rank]
        rounds = math.ceil(len(rows) / (self.ranks * self.micro_batch * self.micro_batch_multiple))
        starts = range(0, rounds * self.micro_batch_multiple * self.micro_batch, self.micro_batch)
        return [hand[start : start + self.micro_batch] for start in starts]


class _Steps(Dataset[StepBatch]):
    def __init__(self, index: Corpus, encoder: ChatTaskEncoder) -> None:
        self._index, self._encoder = index, encoder
        self._readers: dict[int, Any] = {}  # By process, since forked workers would share a file position.

    def __getitem__(self, hand: _Hand) -> StepBatch:
        micro_batches, cursor = hand
        problems: list[Problem] = []
        sources: list[str] = []
        batches = [self._encoder.batch([self._row(row, problems, sources) for row in rows]) for rows in micro_batches]
        return StepBatch(batches, cursor, problems, sources)

    def _row(self, row: Row, problems: list[Problem], sources: list[str]) -> list[EncodedSample]:
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = self._index.reader()
        encoded = []
        for number in row:
            sample = self._encoder.cook_crude_sample(self._readers[os.getpid()][number], self._encoder.cookers[0], {})
            try:
                encoded.append(self._encoder.encode_sample(sample))
                sources.append(sample.source)
            except SampleError as error:
                problems.append(sample.problem(error))
        return encoded


@dataclass
class StepLoader:
    """Yields `steps` batches from `start` on."""

    index: Corpus
    encoder: ChatTaskEncoder
    plan: RowPlan
    share: Share
    workers: int = 0
    pin_memory: bool = False
    start: Cursor = field(default_factory=Cursor)
    steps: int | None = None

    def __iter__(self) -> Iterator[StepBatch]:
        steps = itertools.islice(self.plan.steps(self.start, self.share.global_batch), self.steps)
        yield from DataLoader(
            _Steps(self.index, self.encoder),
            batch_size=None,
            sampler=((self.share.of(rows, self.index), cursor) for rows, cursor in steps),
            num_workers=self.workers,
            prefetch_factor=1 if self.workers else None,  # One item is a whole step.
            multiprocessing_context="fork" if self.workers else None,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Or it would draw from the global one.
        )
