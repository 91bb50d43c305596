"""How much work a family's images are, for the planner and the FLOP count. Imports no torch."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlmkit.config.sections.data import DataConfig
from vlmkit.models.family import Architecture


class ImageWork(NamedTuple):
    patches: float = 0  # Rows of the tower's layers.
    features: float = 0  # Rows of the projector.
    tower_pairs: float = 0  # Of a query and a key, in one layer.
    tower_keys: float = 0  # Rows that one layer's attention copies, where its windows overlap.
    cross_pairs: float = 0
    cross_keys: float = 0


@dataclass(frozen=True)
class ImageCosts(ABC):
    """A family's `Architecture.costs_class` is a subclass of it."""

    architecture: Any

    @property
    @abstractmethod
    def patches_per_token(self) -> float: ...

    @abstractmethod
    def span(self, image_tokens: float, data: DataConfig) -> float:
        """Return the patches that attend to each other, in a sample with so many image tokens."""

    def usual_share(self, sample_tokens: int) -> float:
        """The share of a sample's tokens that is taken to be images, unless the user says otherwise."""
        return 0.5

    def of_sample(self, tokens: float, image_tokens: float, data: DataConfig) -> ImageWork:
        patches = image_tokens * self.patches_per_token
        return ImageWork(patches, image_tokens, patches * self.span(image_tokens, data))

    def of_batch(self, batch: Any) -> ImageWork:
        """Reads the host's numbers alone, and leaves out the padding."""
        images = batch.images
        patches = round(images.features * self.patches_per_token)
        lengths = images.segments.lengths
        return ImageWork(patches, images.features, pairs_within(patches, lengths, lengths))


def pairs_within(rows: int, queries: Sequence[int], keys: Sequence[int]) -> int:
    """Return the pairs of a query and a key in those segments that lie in the first `rows`."""
    segments = zip(itertools.accumulate(queries), queries, keys, strict=True)
    return sum(length * seen for end, length, seen in segments if end <= rows)


def image_costs(architecture: Architecture) -> ImageCosts:
    return architecture.costs_class()(architecture)
