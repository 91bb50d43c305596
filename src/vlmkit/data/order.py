"""Which samples make up each row and step, and which data-parallel rank takes each row.

The rows depend on the lengths and the seed, never on ranks or workers. A checkpoint stores a cursor into their order,
so changing the order needs a new checkpoint format.
"""

import bisect
import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

WINDOW = 4096  # Samples that are packed together.

Row = list[int]
_CLOSE_ENOUGH = 1.01  # Of the heaviest hand to the mean.
_MOST_SWAPS = 256


class Cursor(NamedTuple):
    epoch: int = 0
    window: int = 0
    row: int = 0


class Quota(NamedTuple):
    """A source's part in each epoch of a blend."""

    size: int
    per_epoch: int


@dataclass(frozen=True)
class RowPlan:
    lengths: np.ndarray
    capacity: int | None  # Tokens per row; None puts each sample in a row of its own.
    seed: int | None  # None keeps the file's order.
    epochs: int | None  # None goes on for ever.
    draws: tuple[Quota, ...] = ()  # Of the sources, whose samples lie end to end. Without any, each sample comes once.

    def rows(self, start: Cursor) -> Iterator[tuple[Row, Cursor]]:
        """Yield each row from `start` on, with the cursor that follows it."""
        for epoch in itertools.count(start.epoch) if self.epochs is None else range(start.epoch, self.epochs):
            order = self._epoch(epoch)
            for window in range(start.window if epoch == start.epoch else 0, -(-len(order) // WINDOW)):
                rows = self._pack(order[window * WINDOW : (window + 1) * WINDOW])
                first = start.row if (epoch, window) == start[:2] else 0
                for place, row in enumerate(self._order(len(rows), epoch, window + 1)[first:], start=first):
                    yield rows[row], Cursor(epoch, window, place + 1)

    def steps(self, start: Cursor, global_batch: int) -> Iterator[tuple[list[Row], Cursor]]:
        """Steps run on across epochs, so only the very last can be short."""
        for step in itertools.batched(self.rows(start), global_batch):
            yield [row for row, _ in step], step[-1][1]

    def fill(self, capacity: int) -> tuple[int, float]:
        """Return the number of rows, and the share of their room that holds tokens."""
        rows = tokens = 0
        for row, _ in self.rows(Cursor()):
            rows, tokens = rows + 1, tokens + min(capacity, int(self.lengths[row].sum()))
        return rows, tokens / (rows * capacity)

    def _epoch(self, epoch: int) -> np.ndarray:
        """A source that is drawn in part goes on where it stopped, so no sample comes twice before all came once."""
        if all(size == count for size, count in self.draws):
            return self._order(len(self.lengths), epoch)
        drawn, start = [], 0
        for source, (size, count) in enumerate(self.draws):
            if count:
                first_pass, skipped = divmod(epoch * count, size)
                passes = range(first_pass, first_pass + -(-(skipped + count) // size))
                orders = np.concatenate([self._order(size, each, 0, source + 1) for each in passes])
                drawn.append(start + orders[skipped : skipped + count])
            start += size
        if self.seed is None:  # Each source keeps its order, spread evenly over the epoch.
            places = np.concatenate([np.arange(0.5, len(each)) / len(each) for each in drawn])
            return np.concatenate(drawn)[np.argsort(places, kind="stable")]
        return np.concatenate(drawn)[self._order(sum(map(len, drawn)), epoch)]

    def _order(self, count: int, *stream: int) -> np.ndarray:
        # RandomState, because NumPy promises never to change its stream.
        return np.arange(count) if self.seed is None else np.random.RandomState([self.seed, *stream]).permutation(count)

    def _pack(self, samples: np.ndarray) -> list[Row]:
        """Best fit, longest first."""
        if self.capacity is None:
            return [[sample] for sample in samples.tolist()]
        rows: list[Row] = []
        room: list[tuple[int, int]] = []  # Free tokens and row, rising.
        longest_first = samples[np.argsort(-self.lengths[samples], kind="stable")]
        for sample, length in zip(longest_first.tolist(), self.lengths[longest_first].tolist(), strict=True):
            tightest = bisect.bisect_left(room, (length, 0))
            free, row = room.pop(tightest) if tightest < len(room) else (self.capacity, len(rows))
            if row == len(rows):
                rows.append([])
            rows[row].append(sample)
            bisect.insort(room, (free - length, row))
        return sorted(sorted(row) for row in rows)


def deal(rows: Sequence[Row], sample_costs: np.ndarray, ranks: int) -> list[list[Row]]:
    """Ranks get like counts and like costs. Each hand goes from heavy to light, as pipelines and experts keep step."""
    costs = np.array([sample_costs[row].sum() for row in rows], dtype=np.float64)
    heaviest_first = np.argsort(-costs, kind="stable")
    owners = _greedy(costs[heaviest_first], ranks)
    _swap(owners, costs[heaviest_first], ranks)
    hands: list[list[Row]] = [[] for _ in range(ranks)]
    for place, owner in zip(heaviest_first, owners, strict=True):
        hands[owner].append(rows[place])
    return hands


def _greedy(falling: np.ndarray, ranks: int) -> np.ndarray:
    """Each row goes to the lightest hand that has room."""
    each, spare = divmod(len(falling), ranks)
    lightest, owners = [(0.0, rank, each + (rank < spare)) for rank in range(min(ranks, len(falling)))], []
    for cost in falling.tolist():
        load, rank, room = heapq.heappop(lightest)
        owners.append(rank)
        if room > 1:
            heapq.heappush(lightest, (load + cost, rank, room - 1))
    return np.array(owners, dtype=np.int64)


def _swap(owners: np.ndarray, costs: np.ndarray, ranks: int) -> None:
    """Trade one row of the heaviest hand at a time, for as long as that helps."""
    for _ in range(_MOST_SWAPS):
        loads = np.bincount(owners, costs, ranks)
        if loads.max() <= _CLOSE_ENOUGH * loads.mean():
            return
        own = np.flatnonzero(owners == loads.argmax())
        moved = costs[own, None] - costs
        after = np.maximum(loads.max() - moved, loads[owners] + moved)
        given, taken = np.unravel_index(after.argmin(), after.shape)
        if after[given, taken] >= loads.max():
            return
        owners[[own[given], taken]] = owners[[taken, own[given]]]
