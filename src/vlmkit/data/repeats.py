"""Tell which of a step's images are the same, and which micro-batches can share one pass of the tower for them."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlmkit.data.conversation import Media, SampleError
from vlmkit.data.encoding.task_encoder import Visual
from vlmkit.data.media.images import open_media


class Use(NamedTuple):
    """One place where a sample shows an image or a video."""

    key: str  # Equal for those that give the tower the same input.
    sample: int
    place: int  # Among the sample's visuals.
    patches: int
    features: int


def key_of(visual: Visual) -> str:
    """A digest of its bytes, and of what its sample does to them."""
    contents = [_content(media, visual.is_video and len(visual.media) == 1) for media in visual.media]
    described = json.dumps([contents, visual.is_video, visual.grids, visual.settings], sort_keys=True, default=int)
    return hashlib.sha256(described.encode()).hexdigest()[:40]


def _content(media: Media, is_video: bool) -> str:
    try:
        with open_media(media, "video" if is_video else "image") as stream:
            if is_video and isinstance(media, str):  # A clip may be a few seconds of an hour's film.
                status = os.fstat(stream.fileno())
                return f"{media} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            return hashlib.sha256(stream.read()).hexdigest()
    except (SampleError, OSError):  # Decoding it says what is wrong.
        return repr(media)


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
