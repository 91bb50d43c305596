"""Attention in which each query sees one stretch of the keys, which ends at itself or with its image.

Work and memory grow with what the queries see. No kernel is given a mask over the row.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from vlmkit.data.batch import PackedBatch, Segments

_TILE = 128  # Queries.


class Stretch(NamedTuple):
    """Consecutive queries of one sample, and the rows of the keys that any of them sees."""

    queries: range
    keys: range
    two_way: bool = False


class Packed(NamedTuple):
    """Stretches end to end, as a kernel for packed rows takes them."""

    query_rows: torch.Tensor  # Among the band's queries.
    key_rows: torch.Tensor | None  # None for all of them, in order.
    queries: Segments
    keys: Segments


@dataclass(frozen=True, eq=False)
class Band:
    """The queries are those of `stretches`, end to end. The layers that see alike share one."""

    rows: int
    stretches: tuple[Stretch, ...]
    window: int | None  # How far a query sees back, with itself.
    images: tuple[Stretch, ...]  # Within `stretches`: queries that all see each other.
    _made: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, samples: Sequence[int], window: int | None, queries: Iterable[range] | None, images: Iterable[range]
    ) -> Self:
        """`samples` is their lengths. With no `queries`, all rows are."""
        bounds = [0, *itertools.accumulate(samples)]

        def within_samples(runs: Iterable[range], two_way: bool) -> Iterator[Stretch]:
            for run in runs:
                first, last = bisect.bisect(bounds, run.start) - 1, bisect.bisect_left(bounds, run.stop)
                for start, stop in itertools.pairwise(bounds[first : last + 1]):
                    own = range(max(start, run.start), min(stop, run.stop))
                    yield Stretch(own, range(max(start, own.start + 1 - (window or stop)), own.stop), two_way)

        stretches = within_samples([range(bounds[-1])] if queries is None else queries, False)
        return cls(bounds[-1], tuple(stretches), window, tuple(within_samples(images, True)))

    @classmethod
    def over(
        cls,
        batch: PackedBatch,
        window: int | None,
        queries: Iterable[range] | None,
        images: Iterable[range],
        chunked: bool = False,
    ) -> Self:
        """Where answers share a prompt, the keys are those of separate rows, and only the queries are shared."""
        forks = batch.forks
        samples = batch.chunks if chunked and batch.chunks else forks.apart if forks else batch.samples
        if forks:
            queries, images = forks.runs if queries is None else forks.moved(queries), forks.moved(images)
        return cls.of(samples.lengths, window, queries, images)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether this is causal attention over whole samples."""
        lengths = [len(stretch.queries) for stretch in self.stretches]
        is_whole = sum(lengths) == self.rows and all(each.queries == each.keys for each in self.stretches)
        return is_whole and not self.images and max(lengths) <= (self.window or self.rows)

    @functools.cached_property
    def tiles(self) -> list[Stretch]:
        """The stretches, cut at each image and into few enough queries that most of their keys are seen by all."""
        ends = {image.queries.start: image.queries.stop for image in self.images}
        edges, tiles = sorted({*ends, *ends.values()}), []
        for queries, keys, _ in self.stretches:
            inner = edges[bisect.bisect(edges, queries.start) : bisect.bisect_left(edges, queries.stop)]
            for start, stop in itertools.pairwise([queries.start, *inner, queries.stop]):
                for first in range(start, stop, _TILE):
                    own, back = range(first, min(first + _TILE, stop)), first + 1 - (self.window or self.rows)
                    seen = range(max(keys.start, back), stop if start in ends else own.stop)
                    tiles.append(Stretch(own, seen, start in ends))
        return tiles

    def masks(self, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
        """What is added to each tile's scores. It depends on distance alone, so all are views of two small ones."""
        if (dtype, device) not in self._made:
            back = max(queries.start - keys.start for queries, keys, _ in self.tiles)
            ahead = max(keys.stop - queries.start for queries, keys, _ in self.tiles)
            distance = torch.arange(_TILE, device=device).unsqueeze(1) - torch.arange(-back, ahead, device=device)
            too_far = distance >= (self.window or self.rows)
            hidden = torch.stack([too_far | (distance < 0), too_far])
            both = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._made[dtype, device] = [
                both[int(two_way), : len(queries), back + keys.start - queries.start : back + keys.stop - queries.start]
                for queries, keys, two_way in self.tiles
            ]
        return self._made[dtype, device]

    def packed(self, two_way: bool, device: torch.device) -> Packed:
        """The images, or the stretches."""

        def rows(runs: Iterable[range]) -> np.ndarray:
            return np.concatenate([np.arange(run.start, run.stop) for run in runs])

        def sent(places: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(places).to(device, non_blocking=True)

        if (two_way, device) not in self._made:
            queries, keys, _ = zip(*(self.images if two_way else self.stretches), strict=True)
            own, seen = rows(each.queries for each in self.stretches).searchsorted(rows(queries)), rows(keys)
            is_all = np.array_equal(seen, np.arange(self.rows))
            lengths = (Segments.of(list(map(len, runs))).to(device) for runs in (queries, keys))
            self._made[two_way, device] = Packed(sent(own), None if is_all else sent(seen), *lengths)
        return self._made[two_way, device]
