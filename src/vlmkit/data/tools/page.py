"""One self-contained HTML page of samples beside their images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from vlmkit.base.document import render
from vlmkit.data.conversation import Box, Conversation, Problem, printable
from vlmkit.data.media.images import load_image, thumbnail_url
from vlmkit.data.media.video import load_frames
from vlmkit.data.tools.show import View

_IMAGE_SIDE, _FRAME_SIDE = 720, 240


class _Figure(NamedTuple):
    kind: str
    caption: str
    url: str
    boxes: Sequence[tuple[int, str]] = ()  # Each one's number, and its place as CSS.


def as_page(shown: Sequence[View | Problem]) -> str:
    return render("data/tools/page.html.jinja", shown=shown, figures=_figures, printable=printable)


def _figures(sample: Conversation) -> Iterator[_Figure]:
    for number, entry in enumerate(sample.images):
        image = load_image(entry, sample.pixel_cap)
        boxes = [(count, _place(box)) for count, box in enumerate(sample.boxes, 1) if box["image"] == number]
        caption = f"Image {number + 1}, {image.width} x {image.height}"
        yield _Figure("still", caption, thumbnail_url(image, _IMAGE_SIDE), boxes)
    for video in sample.videos:
        for frame, seconds in zip(load_frames(video), video["clip"]["seconds"], strict=True):
            yield _Figure("frame", f"{seconds:.2f} s", thumbnail_url(Image.fromarray(frame), _FRAME_SIDE))


def _place(box: Box) -> str:
    left, top, right, bottom = (min(max(value / 10, 0), 100) for value in (box["box"] * 2)[:4])  # A point is empty.
    return f"left:{left:g}%;top:{top:g}%;width:{right - left:g}%;height:{bottom - top:g}%"
