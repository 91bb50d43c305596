"""One self-contained HTML page of samples beside their images."""

import base64
import io
from collections.abc import Sequence
from html import escape

from PIL import Image

from vlmkit.base.document import document
from vlmkit.data.conversation import Box, Conversation, Problem, printable
from vlmkit.data.media.images import load_image
from vlmkit.data.media.video import load_frames
from vlmkit.data.tools.show import View

_IMAGE_SIDE, _FRAME_SIDE = 720, 240
_STYLE = """
section { border-top: 1px solid #8886; padding: .75rem 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1rem; margin: 0 } p { margin: 0 0 .75rem } .facts, figcaption { opacity: .75; font-size: .85rem }
.sides { display: flex; flex-wrap: wrap; gap: 1.5rem; align-items: flex-start }
.media { flex: 0 1 22.5rem; display: flex; flex-wrap: wrap; gap: .5rem } .media:empty { display: none }
figure { margin: 0; width: 100% } figure.frame { width: calc(33.3% - .34rem) }
.picture { position: relative; width: fit-content; min-width: 6rem }
img { display: block; width: 100%; max-height: 30rem; outline: 1px solid #8886 }
.box { position: absolute; outline: 2px solid #f0f; box-shadow: 0 0 0 3px #fff }
.box b { background: #f0f; color: #000; font-size: .7rem; padding: 0 .2rem; position: absolute; white-space: pre }
pre { flex: 1 1 22rem; margin: 0; white-space: pre-wrap; font-size: .875rem }
mark { background: #b7f0c1; color: #000 } .image { background: #cfe3ff; color: #000 } .problem { color: #e03131 }
"""
_HEAD = """<h1>Samples as the model sees them</h1>
<p>Loss is taken on <mark>text like this</mark>. <span class="image">Image tokens</span> are shown as a count.</p>
"""
_TAGS = {"context": "{}", "supervised": "<mark>{}</mark>", "image": '<span class="image">{}</span>'}


def as_page(shown: Sequence[View | Problem]) -> str:
    sections = "\n".join(f"<section>{_section(view)}</section>" for view in shown)
    return document("vlmkit data show", _STYLE, _HEAD + sections)


def _section(view: View | Problem) -> str:
    if isinstance(view, Problem):
        return f'<p class="problem">{escape(str(view))}</p>'
    text = "".join(_TAGS[kind].format(escape(printable(run))) for kind, run in view.runs)
    return (
        f'<h2>{escape(printable(view.sample.source))}</h2><p class="facts">{escape(view.facts)}</p>'
        f'<div class="sides"><div class="media">{"".join(_figures(view.sample))}</div><pre>{text}</pre></div>'
    )


def _figures(sample: Conversation) -> list[str]:
    figures = []
    for number, entry in enumerate(sample.images):
        image = load_image(entry, sample.pixel_cap)
        boxes = "".join(_box(box, place) for place, box in enumerate(sample.boxes, 1) if box["image"] == number)
        caption = f"Image {number + 1}, {image.width} x {image.height}"
        figures.append(f"<figure>{_picture(image, _IMAGE_SIDE, caption, boxes)}</figure>")
    for video in sample.videos:
        for frame, seconds in zip(load_frames(video), video["clip"]["seconds"], strict=True):
            picture = _picture(Image.fromarray(frame), _FRAME_SIDE, f"{seconds:.2f} s")
            figures.append(f'<figure class="frame">{picture}</figure>')
    return figures


def _picture(image: Image.Image, side: int, caption: str, boxes: str = "") -> str:
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), "JPEG", quality=88)
    tag = f'<img alt="{caption}" src="data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}">'
    return f'<div class="picture">{tag}{boxes}</div><figcaption>{caption}</figcaption>'


def _box(box: Box, number: int) -> str:
    left, top, right, bottom = (min(max(value / 10, 0), 100) for value in (box["box"] * 2)[:4])  # A point is empty.
    place = f"left:{left:g}%;top:{top:g}%;width:{right - left:g}%;height:{bottom - top:g}%"
    return f'<div class="box" style="{place}"><b>{number}</b></div>'
