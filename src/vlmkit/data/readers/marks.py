"""Decide which marks in a sample's text are places for its media and its boxes, and which are only text."""

import re
from typing import Any

from vlmkit.base.text import counted
from vlmkit.data.conversation import VIDEO, Media, SampleError, Turn, TurnPart, count_places
from vlmkit.data.readers.messages import Mark, box_part
from vlmkit.data.readers.record import Plain, as_list, as_text, quoted, unpacked

_NUMBERED = re.compile(r"<\|?image[ _]?([0-9]{1,4})\|?>")
_BOX_UNITS = {"real": "pixels", "norm1": "fractions", "norm1000": "thousandths"}
_IF_TEXT = "If it is only text, set data.literal_marks=true"


def is_place(part: TurnPart) -> bool:
    """Whether it is where an image or a video goes, or a mark for that."""
    return part is None or part == VIDEO or isinstance(part, Mark)


def settle_marks(turns: list[Turn], images: int, videos: int, are_literal: bool, is_flat: bool) -> list[str]:
    """Turn each mark into a place, or into text. Return notes. A flat row's answer is a cell, and so is text."""
    marked = [
        (turn, place, part) for turn in turns for place, part in enumerate(turn["parts"]) if isinstance(part, Mark)
    ]
    asked: list[str] = [mark for turn, _, mark in marked if turn["role"] in ("user", "tool")]
    may_mark_video = videos and "<video>" not in asked and not count_places(turns, VIDEO)
    has_media = {"<image>": images or may_mark_video, "<video>": videos}
    are_placed = images > 0 and images == asked.count("<image>") + count_places(turns, None)
    kept = False
    for turn, place, mark in marked:
        is_asked = turn["role"] in ("user", "tool")
        if is_asked and (has_media[mark] or not are_literal):
            turn["parts"][place] = None if mark == "<image>" else VIDEO
        elif are_literal or are_placed or (is_flat and turn["role"] == "assistant"):
            turn["parts"][place], kept = str(mark), True
        else:
            raise SampleError(f"the {turn['role']} turn holds an <image> mark; move it to a user turn. {_IF_TEXT}")
    kept = kept or any(isinstance(part, Plain) and "<image>" in part for turn in turns for part in turn["parts"])
    return ["keep an <image> or <video> as plain text"] if kept else []


def place_numbered(turns: list[Turn], images: dict[int, Media], are_literal: bool) -> list[Media]:
    """Put each image where `<image N>` names it, and the others first. Return them in their order."""
    asking = [turn for turn in turns if turn["role"] == "user"]
    named = [
        int(number)
        for turn in asking
        for part in turn["parts"]
        if _has_marks(part)
        for number in _NUMBERED.findall(str(part))
    ]
    if not named or count_places(turns, None) or (not images and (are_literal or count_places(turns, VIDEO))):
        return list(images.values())
    if 0 in named and 0 not in images:
        images = {number - 1: image for number, image in images.items()}
    if lost := [number for number in named if number not in images]:
        raise SampleError(f"names <image {lost[0]}> but has no such image; add it{'' if images else '. ' + _IF_TEXT}")
    for turn in asking:
        parts: list[TurnPart] = []
        for part in turn["parts"]:
            pieces = _NUMBERED.split(str(part)) if _has_marks(part) else [part]
            parts += [None if place % 2 else piece for place, piece in enumerate(pieces) if piece != ""]
        turn["parts"] = parts
    others = [image for number, image in images.items() if number not in named]
    asking[0]["parts"][:0] = [None] * len(others)
    return others + [images[number] for number in named]


def _has_marks(part: TurnPart) -> bool:
    return isinstance(part, str) and not isinstance(part, Plain) and "<" in part


def drop_mark_newlines(turns: list[Turn]) -> None:
    """LLaVA sets a mark on a line of its own. The line break belongs to the format, and no prompt would have it."""
    for turn in turns:
        parts = turn["parts"]
        for place, part in enumerate(parts):
            if isinstance(part, str) and place and not isinstance(parts[place - 1], str):
                parts[place] = part = part.removeprefix("\n")
            if isinstance(part, str) and place + 1 < len(parts) and not isinstance(parts[place + 1], str):
                parts[place] = part.removesuffix("\n")
        turn["parts"] = [part for part in parts if part != ""]


def place_media(turns: list[Turn], images: int, videos: int) -> None:
    """Media with no marks at all go before the first user text."""
    first_user = next((turn for turn in turns if turn["role"] == "user"), None)
    if videos and not images and not count_places(turns, VIDEO) and count_places(turns, None) == videos:
        for turn in turns:  # LLaVA's video sets mark a video with <image>.
            turn["parts"] = [VIDEO if part is None else part for part in turn["parts"]]
    for place, kind, count in ((VIDEO, "video", videos), (None, "image", images)):
        marks = count_places(turns, place)
        if marks == 0 and first_user:
            first_user["parts"][:0] = [place] * count
        elif marks != count:
            found = f"{counted(marks, f'<{kind}> placeholder')} but {counted(count, kind)}"
            raise SampleError(
                f"has {found}; give each {kind} one mark in a user turn{'' if count else '. ' + _IF_TEXT}"
            )


def fill_objects(turns: list[Turn], fields: dict[str, Any]) -> None:
    """Put the boxes and names in "objects" where the <bbox> and <ref-object> marks are."""
    if "objects" not in fields:
        return
    marks = re.compile("(<bbox>|<ref-object>)")
    pieces: list[list[Any]] = [
        [piece for part in turn["parts"] for piece in (marks.split(str(part)) if _has_marks(part) else [part])]
        for turn in turns
    ]
    spelt = [piece for each in pieces for piece in each if _has_marks(piece)]
    counts = {mark: spelt.count(mark) for mark in ("<bbox>", "<ref-object>")}
    if not any(counts.values()):
        return
    objects = unpacked(fields.pop("objects"), "objects")
    if not isinstance(objects, dict):
        raise SampleError('"objects" must look like {"bbox": [[x1, y1, x2, y2]], "ref": ["a cat"]}')
    boxes, kind = as_list(objects.get("bbox")), str(objects.get("bbox_type") or "real")
    owners = as_list(objects.get("image_id")) or [0] * len(boxes)
    if kind not in _BOX_UNITS:
        raise SampleError(f'"bbox_type" is {quoted(kind)}; use real for pixels, norm1 or norm1000')
    if len(owners) != len(boxes) or (boxes and not objects.get("image_id") and count_places(turns, None) > 1):
        raise SampleError('"objects" needs an "image_id" for each box, to say which image it is of, counted from 0')
    fillings: dict[str, list[TurnPart]] = {
        "<bbox>": [box_part(box, owner, _BOX_UNITS[kind]) for box, owner in zip(boxes, owners, strict=True)],
        "<ref-object>": [as_text(name) for name in as_list(objects.get("ref"))],
    }
    for mark, count in counts.items():
        if count != len(fillings[mark]) and (count or mark == "<bbox>"):
            raise SampleError(f'has {count} {mark} marks but "objects" has {len(fillings[mark])}; make them agree')
    for turn, each in zip(turns, pieces, strict=True):
        filled = [fillings[piece].pop(0) if _has_marks(piece) and piece in fillings else piece for piece in each]
        turn["parts"] = [part for part in filled if part != ""]


def join_plain(turns: list[Turn]) -> None:
    """Once no mark is left to find, a cell's text is one with the text around it."""
    for turn in (turn for turn in turns if any(isinstance(part, Plain) for part in turn["parts"])):
        parts: list[TurnPart] = []
        for part in turn["parts"]:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(str(part) if isinstance(part, str) else part)
        turn["parts"] = parts
