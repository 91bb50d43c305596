"""Share out a step's rows among the data-parallel ranks. The slowest rank sets the step's time."""

import heapq
from collections.abc import Sequence

import numpy as np

from vlmkit.data.order.packing import Row

_CLOSE_ENOUGH = 1.01  # Of the heaviest hand to the mean.
_MOST_SWAPS = 256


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
