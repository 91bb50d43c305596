"""Which data-parallel ranks share their towers' work, where a step has too few rows to be evened out by dealing.

One sample can cost more than a rank's even share, so no repacking would do. The ranks of a pool each take an equal
shard of all their patches, as those of context parallelism do, and the rows stay as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlmkit.data.order import Row

Hand = list[Row]
MOST_PATCHES = 0.9  # Of what a rank could take alone. A pool's layers keep one more tensor, of about fifteen.
_MOST_SWAPS = 256


class Costs(NamedTuple):
    """Of each sample."""

    tower: np.ndarray
    decoder: np.ndarray


def pooled(hands: list[Hand], costs: Costs, size: int) -> list[Hand]:
    """Reorder the hands, so that each `size` in a row make a pool. Heavy text goes with light images."""
    tower, decoder = (np.array([sum(each[row].sum() for row in hand) for hand in hands], np.float64) for each in costs)
    tower /= size
    members = np.argsort(-decoder, kind="stable").reshape(-1, size)
    for _ in range(_MOST_SWAPS):
        towers, decoders = tower[members], decoder[members]
        second, first = np.sort(decoders, axis=1)[:, -2:, None].swapaxes(0, 1)
        # What each pool's other members come to, for each member that it might give up.
        rest, slowest = towers.sum(axis=1, keepdims=True) - towers, np.where(decoders == first, second, first)
        loads = towers.sum(axis=1) + first[:, 0]
        worst = loads.argmax()
        own = np.s_[worst, :, None, None]
        after = np.maximum(
            rest[own] + towers + np.maximum(slowest[own], decoders),
            rest + towers[own] + np.maximum(slowest, decoders[own]),
        )
        after[:, worst] = np.inf
        given, pool, taken = np.unravel_index(after.argmin(), after.shape)
        if after[given, pool, taken] >= loads[worst]:
            break
        members[[worst, pool], [given, taken]] = members[[pool, worst], [taken, given]]
    return [hands[rank] for rank in members.flat]


def has_room(patches: Sequence[Sequence[float]], counted: float) -> bool:
    """Whether a pool may even out these patches, given by micro-batch and rank.

    No rank then holds more than the heaviest would alone, or than the planner has `counted`.
    """
    return max(sum(each) / len(each) for each in patches) <= MOST_PATCHES * max(counted, *map(max, patches))


def pool_time(hands: Sequence[Hand], costs: Costs, micro_batch: int = 1) -> float:
    """In each micro-batch the ranks of a pool wait for each other's text."""
    total = 0.0
    for start in range(0, max(map(len, hands)), micro_batch):
        samples = [[number for row in hand[start : start + micro_batch] for number in row] for hand in hands]
        total += sum(costs.tower[own].sum() for own in samples) / len(hands)
        total += max(costs.decoder[own].sum() for own in samples)
    return total
