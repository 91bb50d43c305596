"""The keys and values that generated tokens attend to."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from vlmkit.data.batch import Segments
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.attention import PackedAttention, attend

_STEPS_OF_ROOM = 128  # A full store grows by this many steps' tokens.


class Reach:
    """Which stored keys each sample sees, in all the layers of one kind. A store holds keys as they arrive."""

    def __init__(self, ends: np.ndarray, grows: bool, chunk: int | None, device: torch.device) -> None:
        """`ends` is where each prompt's last token lies in the batch. Image keys do not grow with the text."""
        self._ends, self.grows, self._chunk, self._device = ends, grows, chunk, device
        self._slots: list[np.ndarray] | None = None
        self.stored = 0

    def start(self, queries: Segments, keys: Segments) -> torch.Tensor:
        """Return the keys to keep: those that each prompt's last token sees, since no later one sees earlier ones."""
        if self._slots is None:
            segments = np.searchsorted(np.cumsum(queries.lengths), self._ends, side="right")
            bounds = np.cumsum([0, *keys.lengths])
            kept = [np.arange(bounds[segment], bounds[segment + 1]) for segment in segments]
            self._kept, self.stored = self._as_index(kept), sum(map(len, kept))
            self._slots = np.split(np.arange(self.stored), np.cumsum([len(each) for each in kept], dtype=int)[:-1])
        return self._kept

    def advance(self, live: Sequence[int]) -> None:
        """Plan a step with one new token for each of these samples."""
        if self._slots is None:
            return
        for sample in live if self.grows else ():
            begins_chunk = len(self._slots[sample]) == self._chunk
            self._slots[sample] = np.append(
                self._slots[sample][:0] if begins_chunk else self._slots[sample], self.stored
            )
            self.stored += 1
        seen = [self._slots[sample] for sample in live]
        self.queries = Segments.of([1] * len(seen)).to(self._device)
        self.keys = Segments.of([len(each) for each in seen]).to(self._device)
        in_one_piece = len(seen) == 1 and seen[0][-1] - seen[0][0] + 1 == len(seen[0])  # Then nothing is copied.
        self.seen = slice(int(seen[0][0]), int(seen[0][-1]) + 1) if in_one_piece else self._as_index(seen)

    def _as_index(self, slots: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *slots])).to(self._device)


class _LayerStore:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._store: torch.Tensor | None = None  # [2, slots, heads, size]: keys, and values.

    @property
    def is_filled(self) -> bool:
        return self._store is not None

    def fill(self, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments) -> None:
        kept = self._reach.start(queries, keys)
        self._store = torch.stack([key.index_select(0, kept), value.index_select(0, kept)])

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """The first rows are the live samples' new tokens, and the rest is padding."""
        assert self._store is not None
        reach, live = self._reach, len(self._reach.queries.lengths)
        if not live:
            return torch.zeros_like(query)
        if reach.grows:
            if reach.stored > self._store.shape[1]:
                self._store = F.pad(self._store, (0, 0, 0, 0, 0, live * _STEPS_OF_ROOM))
            self._store[:, reach.stored - live : reach.stored] = torch.stack([key[:live], value[:live]])
        seen = self._store[:, reach.seen] if isinstance(reach.seen, slice) else self._store.index_select(1, reach.seen)
        output = attend(query[:live], seen[0], seen[1], reach.queries, reach.keys, causal=False)
        return F.pad(output, (0, 0, 0, 0, 0, len(query) - live))


@contextlib.contextmanager
def caching(chunks: Sequence[VisionLanguageModel], ends: np.ndarray) -> Iterator[list[Reach]]:
    """The first pass fills the stores with a batch of prompts. Advance each reach before each later pass."""
    chunk, device = chunks[0].language_model.shape.chunk, chunks[0].grid.device
    modules = (module for each in chunks for module in each.language_model.modules())
    layers = [module for module in modules if isinstance(module, PackedAttention)]
    reaches = {
        spec: Reach(ends, not spec.windowed, chunk if spec.chunked else None, device)
        for spec in {layer.spec for layer in layers}
    }
    try:
        for layer in layers:
            layer.cache = _LayerStore(reaches[layer.spec])
        yield list(reaches.values())
    finally:
        for layer in layers:
            layer.cache = None
