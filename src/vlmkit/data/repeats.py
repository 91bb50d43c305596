"""Tell which of a step's images are the same, and which micro-batches can share one pass of the tower for them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Use(NamedTuple):
    """One place where a sample shows an image or a video."""

    key: str  # Equal for those that give the tower the same input.
    sample: int
    place: int  # Among the sample's visuals.
    patches: int
    features: int


def distinct(uses: Iterable[Use]) -> list[Use]:
    """The first use of each."""
    first: dict[str, Use] = {}
    for use in uses:
        first.setdefault(use.key, use)
    return list(first.values())


def spans(micro_batches: Sequence[Sequence[Use]], most_patches: float) -> list[range]:
    """Join consecutive micro-batches that have an image in common, as far as `most_patches` hold their images."""
    found: list[range] = []
    start = 0
    while start < len(micro_batches):
        held = {use.key: use.patches for use in micro_batches[start]}
        last, patches = start, sum(held.values())
        for place in range(start + 1, len(micro_batches) if held else 0):
            own = {use.key: use.patches for use in micro_batches[place]}
            patches += sum(count for key, count in own.items() if key not in held)
            if patches > most_patches:
                break
            if not held.keys().isdisjoint(own):
                last = place
            held |= own
        found.append(range(start, last + 1))
        start = last + 1
    return found
