"""What the layers remember of the answers that are being written, each in a slot of its own.

The slots in use are always the first ones, so a pass works in place on one stretch of each layer's tensors.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from vlmkit.data.batch import Segments

_KEY_MULTIPLE = 16  # CUDA's kernel would copy a mask of another width.


class Cache:
    """A pass either reads whole prompts into empty slots, or takes a step: row i is slot i's newest token.

    In both, the rows after the last are padding.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_step = device, False
        self.slots = self.tokens = 0  # What there is room for. Each tensor follows a change when it is next used.
        self.lengths = np.empty(0, np.int64)  # The tokens of each slot in use, with those of this pass.
        self._states: dict[Hashable, torch.Tensor] = {}
        self._begin(first=0, is_step=False)

    def __contains__(self, owner: Hashable) -> bool:
        return owner in self._states

    def state(
        self, owner: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None
    ) -> torch.Tensor:
        """Return [this pass's slots, *shape], to change in place. A prompt finds its slot's part zero.

        `owner` is any key, such as the layer. Its tensor is made again only for another shape, with what still fits.
        """
        held, wanted = self._states.get(owner), (self.slots, *shape)
        if held is None or held.shape != wanted:
            self._states[owner] = torch.zeros(wanted, dtype=dtype, device=device or self.device)
            if held is not None:
                shared = tuple(slice(min(sizes)) for sizes in zip(held.shape, wanted, strict=True))
                self._states[owner][shared] = held[shared]
        return self._states[owner][self._first : len(self.lengths)]

    def shape_of(self, owner: Hashable) -> Sequence[int]:
        return self._states[owner].shape[1:]

    @property
    def active(self) -> np.ndarray:
        """The lengths of this pass's slots."""
        return self.lengths[self._first :]

    @property
    def ends(self) -> np.ndarray:
        """The row of each one's last token in this pass."""
        return np.arange(len(self.active)) if self.is_step else self.active.cumsum() - 1

    def begin_prompts(self, lengths: Sequence[int]) -> None:
        first, self.lengths = len(self.lengths), np.append(self.lengths, lengths)
        for state in self._states.values():
            state[first : len(self.lengths)].zero_()
        self._begin(first, is_step=False)

    def fork(self, places: Sequence[int]) -> None:
        """After a pass of prompts, add a slot for each of `places`, as a copy of that prompt's."""
        sources, first = [self._first + place for place in places], len(self.lengths)
        self.lengths = np.append(self.lengths, self.lengths[sources])
        for state in self._states.values():
            for slot, source in zip(range(first, len(state)), sources, strict=False):
                state[slot] = state[source]

    def begin_step(self) -> None:
        self.lengths = self.lengths + 1
        self._begin(first=0, is_step=True)

    def _begin(self, first: int, is_step: bool) -> None:
        self._first, self.is_step = first, is_step
        self.views: dict[Hashable, _View] = {}  # The layers of one reach share theirs.

    def release(self, slot: int) -> None:
        """The last slot in use takes its place."""
        last = len(self.lengths) - 1
        if slot != last:
            for state in (state for state in self._states.values() if slot < len(state)):
                state[slot] = state[last] if last < len(state) else 0
        self.lengths[slot] = self.lengths[last]
        self.lengths = self.lengths[:last]


@dataclass(frozen=True)
class Reach:
    """Which of a sample's keys its newest token sees. By default, all."""

    chunk: int | None = None  # Those since the last multiple of this.
    window: int | None = None  # The last so many, with its own.
    fixed: bool = False  # Those that the prompt's last token saw, which are not the text's.

    def seen(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths - 1) % self.chunk + 1 if self.chunk else np.minimum(lengths, self.window or lengths)


class _View(NamedTuple):
    places: torch.Tensor  # [slots, 1, 1, 1]: where each newest key goes.
    width: int
    mask: torch.Tensor  # [slots, 1, 1, width], added to the scores.


class KeyStore:
    """One layer's keys and values, as [slots, 2, heads, places, size]. A chunk or a window goes round its places."""

    def __init__(self, cache: Cache, owner: Hashable, reach: Reach) -> None:
        self._cache, self._owner, self._reach = cache, owner, reach
        self._round = reach.chunk or reach.window or cache.tokens

    def fill(self, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments) -> None:
        """Keep what each prompt's last token sees, since no later one sees earlier keys."""
        cache, reach = self._cache, self._reach
        if reach.fixed:
            segments = np.searchsorted(np.cumsum(queries.lengths), cache.ends, side="right")
            counts, stops = np.array(keys.lengths)[segments], np.cumsum(keys.lengths)[segments]
            self._fixed_counts()[:] = counts
        else:
            counts, stops = reach.seen(cache.active), cache.ends + 1
        store = self._store(key, int(counts.max()))
        for slot, count, stop, length in zip(store, counts.tolist(), stops.tolist(), cache.active, strict=True):
            for half, source in zip(slot, (key, value), strict=True):
                kept = source[stop - count : stop].transpose(0, 1)
                half[:, :count] = kept.roll(int(length), dims=1) if count == reach.window else kept

    def append(self, key: torch.Tensor, value: torch.Tensor) -> None:
        if (live := len(self._cache.active)) and not self._reach.fixed:
            newest = torch.stack([key[:live], value[:live]], dim=1).unsqueeze(3)
            self._store(key).scatter_(3, self._view(key.dtype).places.unsqueeze(1).expand_as(newest), newest)

    def attend(self, query: torch.Tensor) -> torch.Tensor:
        """Takes and returns a step's [rows, heads, size]."""
        if not (live := len(self._cache.active)):
            return torch.zeros_like(query)
        view = self._view(query.dtype)
        store = self._cache.state(self._owner, self._cache.shape_of(self._owner), query.dtype)
        key, value = store[:, :, :, : view.width].unbind(1)
        grouped = query[:live].unflatten(1, (key.shape[1], -1))  # As the queries of one head, so no key is repeated.
        output = F.scaled_dot_product_attention(grouped, key, value, view.mask).flatten(1, 2)
        return output if live == len(query) else F.pad(output, (0, 0, 0, 0, 0, len(query) - live))

    def _store(self, key: torch.Tensor, longest: int = 0) -> torch.Tensor:
        cache, places = self._cache, min(self._round, self._cache.tokens)
        if self._reach.fixed:
            places = max(longest, cache.shape_of(self._owner)[2] if self._owner in cache else 0)
        return cache.state(self._owner, (2, key.shape[1], _rounded(places), key.shape[2]), key.dtype)

    def _fixed_counts(self) -> np.ndarray:
        return self._cache.state(self._reach, (), torch.int64, torch.device("cpu")).numpy()

    def _view(self, dtype: torch.dtype) -> _View:
        cache, reach = self._cache, self._reach
        if reach not in cache.views:
            # A prompt with no image has no fixed keys. It gets one of zeros, as the kernels need some.
            counts = self._fixed_counts().clip(1) if reach.fixed else reach.seen(cache.active)
            width, on_host = _rounded(int(counts.max())), np.stack([(cache.active - 1) % self._round, counts])
            places, seen = torch.from_numpy(on_host).to(cache.device, non_blocking=True).view(2, -1, 1, 1, 1)
            unseen = torch.arange(width, device=cache.device) >= seen
            mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
            cache.views[reach] = _View(places, width, mask)
        return cache.views[reach]


def _rounded(keys: int) -> int:
    return -(-keys // _KEY_MULTIPLE) * _KEY_MULTIPLE
