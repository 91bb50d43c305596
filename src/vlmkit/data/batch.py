"""The values that the data workers hand to the model."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

UNSUPERVISED = -100


class _Tensors:
    """Moves all the tensors in a dataclass together."""

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor | _Tensors):
                changed[name] = change(value) if isinstance(value, torch.Tensor) else value.map(change)
        return dataclasses.replace(self, **changed)  # type: ignore[type-var]

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


@dataclass(frozen=True)
class Segments(_Tensors):
    """Consecutive stretches of a sequence. Attention stays within each."""

    lengths: tuple[int, ...]
    boundaries: torch.Tensor  # [segments + 1], int32

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        kept = tuple(length for length in lengths if length)
        return cls(kept, torch.tensor([0, *itertools.accumulate(kept)], dtype=torch.int32))


@dataclass(frozen=True)
class Picks(_Tensors):
    """Some places in a sequence, counted per shard on the host so that a rank finds its own without a device sync."""

    index: torch.Tensor  # [picks], rising
    before_shard: tuple[int, ...]  # [shards + 1]
    shard_length: int

    @classmethod
    def where(cls, mask: np.ndarray, shards: int) -> Self:
        counts = mask.reshape(shards, -1).sum(axis=1).tolist()
        return cls(torch.from_numpy(np.flatnonzero(mask)), (0, *itertools.accumulate(counts)), len(mask) // shards)

    def __len__(self) -> int:
        return self.before_shard[-1]

    def span(self, shards: range) -> slice:
        """Which picks fall in these shards."""
        return slice(self.before_shard[shards.start], self.before_shard[shards.stop])

    def rows(self, shards: range) -> torch.Tensor:
        """Where they fall, from the start of the first shard."""
        return self.index[self.span(shards)] - shards.start * self.shard_length


@dataclass(frozen=True)
class Patches(_Tensors):
    """One or more images as one packed sequence for the tower."""

    pixels: torch.Tensor  # [patches, values per patch]
    coordinates: torch.Tensor  # [patches, 2], for the rotary embedding
    table_rows: torch.Tensor  # [patches, taps], into the learned position table
    table_weights: torch.Tensor  # [patches, taps]
    segments: Segments  # One per image or tile, then any padding.
    features: int  # The image tokens that the tower makes of them.

    @classmethod
    def blank(cls, patches: int, values: int, taps: int) -> Self:
        pixels, coordinates, table = (torch.zeros(patches, width) for width in (values, 2, taps))
        return cls(pixels, coordinates.long(), table.long(), table, Segments.of([patches]), features=0)


@dataclass(frozen=True)
class EncodedSample:
    tokens: np.ndarray  # [length]
    labels: np.ndarray  # [length]: the next token where that is supervised, else UNSUPERVISED
    positions: np.ndarray  # [length, axes]
    images: tuple[Patches, ...]


@dataclass(frozen=True)
class PackedBatch(_Tensors):
    """A micro-batch: its rows end to end, padded only to a length that the ranks can share."""

    tokens: torch.Tensor  # [length]
    positions: torch.Tensor  # [length, axes], from each sample's own start
    row_ids: torch.Tensor  # [length]; padding has the id after the last row's
    row_tokens: torch.Tensor  # [rows]
    samples: Segments  # One per sample, then any padding.
    chunks: Segments | None  # The samples, cut at the decoder's attention chunk.
    image_slots: Picks
    supervised: Picks
    labels: torch.Tensor | None  # [supervised]
    images: Patches
    sample_count: int
    token_count: int  # Not padding.


@dataclass(frozen=True)
class CrossBatch(PackedBatch):
    """Each image has two segments in `images`: its real tiles, then its padding tiles and the empty tokens."""

    tower_keys: Segments  # What each of those segments attends to, as stretches of `tower_key_index`.
    tower_key_index: torch.Tensor
    cross_queries: Segments  # Spans of text that see the same tiles.
    cross_keys: Segments
    cross_key_index: torch.Tensor  # Into the tower's tokens.
    cross_gates: torch.Tensor  # [length, 2]: whether a token takes the cross-attention's output, and the MLP's.
