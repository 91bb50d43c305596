"""Read COCO's annotations: each caption is a sample, and so is each image with all its boxes."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.readers.containers.json_files import Scanner
from vlmkit.data.readers.containers.streams import check_decoded, open_text
from vlmkit.data.readers.record import (
    DECODER,
    BrokenFile,
    Plain,
    RawSample,
    ReadRecord,
    Record,
    TableHints,
    as_text,
    is_number,
    quoted,
)

_BOX_PROMPT = "Find each object, and give its box and its label as JSON."
_READ = {"image_id", "caption", "bbox", "category_id", "iscrowd"}


def is_coco(path: Path) -> bool:
    """Whether the file's first object lists images as COCO does. A sample's own list has no ids."""
    try:
        first = next((item for key, _, _, item in _items(path) if key == "images"), None)
    except SampleError:
        return False
    return isinstance(first, dict) and "id" in first and ("file_name" in first or "coco_url" in first)


def _items(path: Path) -> Iterator[tuple[str, int, int, Any]]:
    """Yield each item of each list in the file's first object: the list's key, its line, its number, and the item."""
    with open_text(path) as stream:
        scanner = Scanner(stream)
        try:
            for _ in _members(scanner, "{", "}"):
                key = DECODER.decode(scanner.value())
                scanner.expect(":")
                if scanner.peek() != "[":
                    scanner.value()
                    continue
                for entry in _members(scanner, "[", "]"):
                    line, text = scanner.line, scanner.value()
                    check_decoded(text)
                    yield key, line, entry, DECODER.decode(text)
            if scanner.peek():
                raise SampleError("text follows the end of the object; keep one")
        except SampleError as error:
            raise SampleError(f"line {scanner.line}: {error}") from None


def _members(scanner: Scanner, opening: str, closing: str) -> Iterator[int]:
    scanner.expect(opening)
    for number in itertools.count(1):
        if scanner.peek() == closing:
            break
        yield number
        if scanner.peek() != closing:
            scanner.expect(",")
    scanner.advance()


def read_coco(path: Path, hints: TableHints) -> Iterator[Record | Problem]:
    """The lists come in any order, so it takes two passes. Only the images and their boxes are kept in memory."""
    try:
        yield from _records(path)
    except SampleError as error:
        yield BrokenFile(str(path), 1, str(error))


def _records(path: Path) -> Iterator[Record | Problem]:
    file = str(path)
    images: dict[str, tuple[int, int, Any, tuple[Any, Any]]] = {}  # By id: its line, entry, name and size.
    labels: dict[str, Any] = {}
    unread: dict[str, str] = {}
    for key, line, entry, item in _items(path):
        if key in ("images", "categories"):
            if not isinstance(item, dict) or "id" not in item:
                raise SampleError(f'entry {entry} of "{key}" has no "id"; give it one')
            if str(item["id"]) in (images if key == "images" else labels):
                raise SampleError(f'two of its "{key}" have the id {item["id"]}; give each its own')
        if key == "images":
            name = item.get("file_name") or item.get("coco_url")
            images[str(item["id"])] = line, entry, name, (item.get("width"), item.get("height"))
            unread |= dict.fromkeys(item.keys() - {"id", "file_name", "width", "height"}, "")
        elif key == "categories":
            labels[str(item["id"])] = item.get("name")

    boxes: dict[str, list[Any]] = defaultdict(list)
    captioned = set[str]()
    for _, line, entry, item in (each for each in _items(path) if each[0] == "annotations"):
        owner = str(item.get("image_id")) if isinstance(item, dict) else None
        if owner not in images or ("caption" in item) == ("bbox" in item):
            lacks = 'not just one of "caption" and "bbox"' if owner in images else 'an "image_id" that no image has'
            yield Problem.at(file, line, entry, SampleError(f"the annotation has {lacks}; mend it"))
            continue
        rest = {key: value for key, value in item.items() if key not in _READ}
        if "caption" in item:
            captioned.add(owner)
            row = rest | {"image": images[owner][2], "caption": item["caption"]}
            yield ReadRecord(file, line, entry, 0, RawSample(row, unread=unread))
        else:
            boxes[owner].append((item["bbox"], labels.get(str(item.get("category_id"))), item.get("iscrowd")))
            unread |= dict.fromkeys(rest, "")

    for owner, (line, entry, name, size) in images.items():
        try:
            if owner in boxes or (boxes and not captioned):
                yield ReadRecord(file, line, entry, 0, _with_boxes(owner, name, size, boxes.get(owner, []), unread))
            elif owner not in captioned:  # It has no answer to train on, but it can be asked about.
                yield ReadRecord(file, line, entry, 0, RawSample({"id": owner, "image": name}))
        except SampleError as error:
            yield Problem.at(file, line, entry, error)


def _with_boxes(owner: str, name: Any, size: tuple[Any, Any], boxes: list[Any], unread: dict[str, str]) -> RawSample:
    """Boxes are shares of the stated size, so they also suit a resized copy of the image."""
    is_sized = all(is_number(side) and side > 0 for side in size)
    units, (width, height) = ("fractions", size) if is_sized else ("pixels", (1, 1))
    answer: list[Any] = []
    for box, label, _ in (each for each in boxes if not each[2]):
        if not (isinstance(box, list) and len(box) == 4 and all(map(is_number, box))):
            raise SampleError(f"the box {quoted(box)} of {name} is not [x, y, width, height]; mend it")
        if label is None:
            raise SampleError(f'a box of {name} has a "category_id" that no category with a "name" has; mend it')
        corners = [box[0] / width, box[1] / height, (box[0] + box[2]) / width, (box[1] + box[3]) / height]
        answer += [', {"bbox_2d": ' if answer else '{"bbox_2d": ', {"type": "box", "box": corners, "units": units}]
        answer.append(Plain(f', "label": {json.dumps(as_text(label), ensure_ascii=False)}}}'))
    notes = ["have no boxes, so their answer is []"] if not answer else []
    notes += ["have the box of a crowd, which is left out"] if any(crowd for _, _, crowd in boxes) else []
    turns = [{"role": "user", "content": _BOX_PROMPT}, {"role": "assistant", "content": [Plain("["), *answer, "]"]}]
    fields = {"id": owner, "image": name, "messages": turns}
    return RawSample(fields, format="boxes", unread=unread, notes=tuple(notes))
