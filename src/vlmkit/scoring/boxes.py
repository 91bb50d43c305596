"""The boxes in an answer, and how well two sets of them overlap."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = r"\s*(-?(?:[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+))\s*"
_BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:,|[\])]\s*,\s*[\[(]){_NUMBER},{_NUMBER}[\])]")
_LABEL = re.compile(r"""["']label["']\s*:\s*(?:(["'])(.*?)\1|(-?[0-9]+))""")
_PIECE = re.compile(r"\{[^{}]*\}|[^{]+")  # An object with none inside it, or the text between them.
_NONE = re.compile(r"\[\s*\]")


class LabelledBox(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    label: str | None = None

    @property
    def area(self) -> float:
        return max(0, self.right - self.left) * max(0, self.bottom - self.top)


def boxes_in(text: str) -> list[LabelledBox] | None:
    """Read `[x1, y1, x2, y2]` and `(x1, y1), (x2, y2)`. Return None unless there is a box, or an empty list."""
    boxes = []
    for piece in _PIECE.findall(text):
        label = (found[3] or found[2]).strip().lower() if (found := _LABEL.search(piece)) else None
        for left, top, right, bottom in _BOX.findall(piece):
            boxes.append(LabelledBox(float(left), float(top), float(right), float(bottom), label))
    says_none = _NONE.search(text) and len(re.findall(_NUMBER, text)) < 4  # Else it has boxes in another form.
    return boxes if boxes or says_none else None


def iou(one: LabelledBox, other: LabelledBox) -> float:
    if None not in (one.label, other.label) and one.label != other.label:
        return 0.0
    corners = max(one.left, other.left), max(one.top, other.top)
    shared = LabelledBox(*corners, min(one.right, other.right), min(one.bottom, other.bottom)).area
    return shared / (one.area + other.area - shared) if shared else 0.0


def matched_iou(given: Sequence[LabelledBox], wanted: Sequence[LabelledBox]) -> float:
    """The mean under the best pairing, in which a box with no partner has 0."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    if not (given and wanted):
        return float(not (given or wanted))
    overlaps = [[iou(one, other) for other in wanted] for one in given]
    pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return sum(overlaps[row][column] for row, column in pairs) / max(len(given), len(wanted))
