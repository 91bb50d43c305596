"""A sample's images and videos, and how to tell those that are the same."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlmkit.data.batch import EncodedSample, Patches
from vlmkit.data.conversation import Media, SampleError
from vlmkit.data.encoding.pixels import PixelRun
from vlmkit.data.media.images import open_media


class Visual(NamedTuple):
    """An image or a video of a sample, as the index knows it."""

    grids: list[tuple[int, int]]  # One for an image, and one for each still of a video.
    is_video: bool
    decode: Callable[[], list[PixelRun]]  # The one thing that decodes it.
    media: list[Media]  # Its file, or a video's frames.
    settings: Any  # As JSON: all else of its sample that its pixels depend on.


@dataclass(frozen=True, eq=False)
class Decoded:
    """An image or a video. The prompts that show it share one of these."""

    key: str
    patches: list[Patches]  # Without their pixels.
    runs: list[PixelRun]


@dataclass(frozen=True)
class Prompt(EncodedSample):
    """Its `images` are outlines."""

    shown: tuple[Decoded, ...] = ()


def key_of(visual: Visual, known: dict[str, str] | None = None) -> str:
    """A digest of its bytes, and of what its sample does to them.

    A file that is `known` is not read again. So its uses stay equal on each rank, also if a read fails on one.
    """
    files, is_video = {} if known is None else known, visual.is_video and len(visual.media) == 1

    def content(media: Media) -> str:
        if isinstance(media, bytes):
            return _content(media, is_video)
        name = repr(media)  # Of two threads that read it at once, the first counts.
        return files.get(name) or files.setdefault(name, _content(media, is_video))

    contents = list(map(content, visual.media))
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
