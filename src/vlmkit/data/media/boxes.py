"""Write grounding boxes in the coordinates that Qwen3-VL was trained on: 0 to 1000 across the upright image."""

import json
import re
from collections.abc import Sequence
from typing import cast

from vlmkit.data.conversation import VIDEO, Box, SampleError, Turn, TurnPart
from vlmkit.data.media.images import Size, padded

_NUMBER = r"\s*-?\d{1,9}(?:\.\d+)?\s*"
_TYPED = re.compile(rf"""((?:bbox|point)_2d["']?\s*:\s*)\[({_NUMBER}(?:,{_NUMBER})+)\]""")
_SLACK = 0.01  # Annotation tools overshoot the edge a little.


def write_boxes(
    turns: list[Turn], sizes: Sequence[Size], typed_in_pixels: bool, most_aspect: int | None = None
) -> tuple[list[Turn], list[Box]]:
    """Return the turns with each box as text, and the boxes. One typed as `"bbox_2d": [...]` is of the last image.

    A strip past `most_aspect` is shown padded, and its boxes move with it.
    """
    boxes: list[Box] = []
    images_seen = 0

    def written(box: Box) -> str:
        boxes.append(_in_thousandths(box, sizes, most_aspect))
        return json.dumps(boxes[-1]["box"])

    def retyped(match: re.Match[str]) -> str:
        values = [float(value) for value in match[2].split(",")]
        if not typed_in_pixels:
            if images_seen and len(values) in (2, 4):
                box, size = (
                    Box(type="box", box=values, image=images_seen - 1, units="thousandths"),
                    sizes[images_seen - 1],
                )
                if padded(size, most_aspect) != size:
                    return match[1] + written(box)
                boxes.append(box)
            return match[0]
        if len(sizes) != 1:
            raise SampleError(
                f"has a box in its text and {len(sizes)} images, so data.pixel_boxes cannot tell its scale; "
                'write it as a <bbox> mark, with "objects"'
            )
        return match[1] + written(Box(type="box", box=values, image=0, units="pixels"))

    rewritten: list[Turn] = []
    for turn in turns:
        parts: list[TurnPart] = []
        for part in turn["parts"]:
            images_seen += part is None
            if isinstance(part, str):
                parts.append(_TYPED.sub(retyped, part) if "_2d" in part else part)
            else:
                parts.append(part if part in (None, VIDEO) else written(cast(Box, part)))
        rewritten.append({**turn, "parts": parts})
    return rewritten, boxes


def _in_thousandths(box: Box, sizes: Sequence[Size], most_aspect: int | None) -> Box:
    values, shown = box["box"], f"[{', '.join(f'{value:g}' for value in box['box'])}]"
    if not 0 <= box["image"] < len(sizes):
        raise SampleError(f"the box {shown} is of image {box['image']}, counted from 0, but there are {len(sizes)}")
    height, width = {"pixels": sizes[box["image"]], "fractions": (1, 1), "thousandths": (1000, 1000)}[box["units"]]
    if len(values) not in (2, 4) or (len(values) == 4 and (values[0] > values[2] or values[1] > values[3])):
        raise SampleError(f"the box {shown} is not [x1, y1, x2, y2] or [x, y]; give corners, not a width and height")
    shares = [value / side for value, side in zip(values, (width, height, width, height), strict=False)]
    if not all(-_SLACK <= share <= 1 + _SLACK for share in shares):
        raise SampleError(f"the box {shown} lies outside its image, of {width} x {height} {box['units']}; mend it")
    size = sizes[box["image"]]
    down, across = (own / whole for own, whole in zip(size, padded(size, most_aspect), strict=True))
    filled = zip(shares, (across, down, across, down), strict=False)
    thousandths: list[float] = [round(1000 * min(max(share, 0), 1) * part) for share, part in filled]
    return Box(type="box", box=thousandths, image=box["image"], units="thousandths")
