"""Know an image, a video or a question again by its content, whatever file holds it."""

import hashlib
import json
import os
from collections.abc import Sequence

import numpy as np

from vlmkit.data.conversation import Conversation, Media, first_turns, supervised_turns
from vlmkit.data.media.images import open_media

_WINDOWS, _WINDOW_BYTES = 8, 8192  # Of a large file only these are read, spread over it.


def fingerprints(sample: Conversation) -> tuple[int, list[int]]:
    """Return that of the sample's last question with its media, and those of its media or else the first again."""
    media = list(map(_of_media, sample.media()))
    asked = first_turns(sample, supervised_turns(sample)[-1]).turns
    settings = [video.get("settings") for video in sample.videos]
    question = _as_number(json.dumps([asked, media, settings]).encode())
    return question, media or [question]


def _of_media(media: Media) -> int:
    with open_media(media, "file") as stream:
        pieces = [str(size := stream.seek(0, os.SEEK_END)).encode()]
        for start in range(0, size, max(_WINDOW_BYTES, size // _WINDOWS)):
            stream.seek(start)
            pieces.append(stream.read(_WINDOW_BYTES))
    return _as_number(b"".join(pieces))


def _as_number(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def lots_by_image(media: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the lots of several sources' samples. Those that share an image, also by way of others, share a lot.

    Each array of `media` is [places, 2]: a sample's number, which rises, and one of its fingerprints.
    """
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    starts = np.cumsum([0, *(int(each[-1, 0]) + 1 if len(each) else 0 for each in media)])
    samples = np.concatenate([each[:, 0].astype(int) + start for each, start in zip(media, starts, strict=False)])
    distinct, images = np.unique(np.concatenate([each[:, 1] for each in media]), return_inverse=True)
    nodes = len(distinct) + starts[-1]
    links = coo_array((np.ones(len(images), bool), (images, samples + len(distinct))), shape=(nodes, nodes))
    groups = csgraph.connected_components(links, directed=False)[1]
    # A group goes by its least fingerprint, whose low bits are as random as any other's.
    least = distinct[np.unique(groups[: len(distinct)], return_index=True)[1]]
    return np.split(least[groups[len(distinct) :]].astype(np.uint32), starts[1:-1])
