"""Find the columns that hold a sample's images and videos: those that are named, or else by their values."""

import re
import shlex
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import SampleError
from vlmkit.data.readers.finder import Kind
from vlmkit.data.readers.record import as_list, is_empty, maybe_list, plain_key, take_one
from vlmkit.data.readers.row import Row

_IMAGE_KEYS, _VIDEO_KEYS = ("images", "image"), ("videos", "video", "video_path", "frames")
_OTHER_IMAGE_KEYS = ("image_path", "image_paths", "image_file", "image_url", "img", "file_name", "filename")
MEDIA_COLUMNS = (*_IMAGE_KEYS, *_VIDEO_KEYS, *_OTHER_IMAGE_KEYS)
_NUMBERED_KEY = re.compile(r"(.*?)[ _-]?([0-9]{1,4})")
_GIF = re.compile(r"(?i)(^|\.)gif$|^data:image/gif")

_Columns = dict[str, Any]


def take_media(row: Row, data: DataConfig, has_inline: bool) -> tuple[dict[int, Any], list[Any]]:
    """Return the row's images, by the number that a mark would give them, and its videos."""
    images = _named(row, data.image_key, "data.image_key") if data.image_key else _usual(row, _IMAGE_KEYS)
    videos = _named(row, data.video_key, "data.video_key") if data.video_key else _usual(row, _VIDEO_KEYS)
    if not (has_inline or _values(images) or _values(videos)):
        if data.image_key or data.video_key:
            key = "data.image_key" if data.image_key else "data.video_key"
            raise SampleError(f"has nothing in {key}; add it. {row.shown()}")
        images = _usual(row, _OTHER_IMAGE_KEYS)
        if not images:
            images, videos = _by_value(row)
    if not (videos or data.image_key) and row.finder.kind(_values(images)) == "video":
        return {}, _values(images)
    return _numbered(images), [video for value in videos.values() for video in _videos(value, row)]


def _named(row: Row, names: str | list[str], key: str) -> _Columns:
    return {plain_key(name): row.named(name, key) for name in as_list(names)}


def _values(columns: _Columns) -> list[Any]:
    return [each for value in columns.values() for each in as_list(maybe_list(value))]


def _numbered(images: _Columns) -> dict[int, Any]:
    """The image of a column such as image_3 is the third, even if some before it are empty."""
    own = {
        int(found[2]): _values({key: value}) for key, value in images.items() if (found := _NUMBERED_KEY.fullmatch(key))
    }
    if len(own) == len(images) and all(len(values) < 2 for values in own.values()):
        return {number: values[0] for number, values in own.items() if values}
    return dict(enumerate(_values(images), 1))


def _videos(value: Any, row: Row) -> list[Any]:
    """A list of images is the frames of one video, but a GIF is a whole one."""

    def is_frame(item: Any) -> bool:
        name = item.get("path") if isinstance(item, dict) else item
        is_gif = item.startswith(b"GIF8") if isinstance(item, bytes) else isinstance(name, str) and _GIF.search(name)
        return not (isinstance(item, list) or is_gif) and row.finder.kind(item) == "image"

    listed = as_list(maybe_list(value))
    return [listed] if listed and all(map(is_frame, listed)) else listed


def _usual(row: Row, keys: tuple[str, ...]) -> _Columns:
    """A number under "frames" only counts them, and a URL is where media came from if the sample holds them."""
    if not (present := {key: row.fields[key] for key in keys if key in row.fields}):
        return {}
    is_count = isinstance(frames := present.get("frames"), int | str) and str(frames).isdecimal()
    if is_count and (len(present) > 1 or _media(row)):
        del present["frames"]
    are_remote = all(map(row.finder.is_out_of_reach, _values(present)))
    if are_remote and any(map(row.finder.is_inside, _media(row).values())):
        return {}
    value = take_one(row.fields, tuple(present), "choose one with data.image_key or data.video_key")
    return {} if is_empty(value) else {keys[0]: value}


def _media(row: Row) -> _Columns:
    return {key: value for key, value in row.fields.items() if row.finder.kind(value) in ("image", "video")}


def _by_value(row: Row) -> tuple[_Columns, _Columns]:
    """What the sample holds comes before a path, and a path before a URL."""
    finder, found = row.finder, _media(row)
    inside = {key: value for key, value in found.items() if finder.is_inside(value)}
    near = {key: value for key, value in found.items() if not finder.is_out_of_reach(value)}
    found = inside or near or found
    return _together(row, found, "image"), _together(row, found, "video")


def _together(row: Row, found: _Columns, kind: Kind) -> _Columns:
    """Several columns go together only if they are numbered, or are the parts of a shard."""
    keys = [key for key, value in found.items() if row.finder.kind(value) == kind]
    if not all(isinstance(found[key], str) and found[key] in row.finder.parts for key in keys):
        numbered, names = [match for key in keys if (match := _NUMBERED_KEY.fullmatch(key))], list(map(row.spelt, keys))
        if len(numbered) == len(keys) and len({match[1] for match in numbered}) == 1:
            keys = [match[0] for match in sorted(numbered, key=lambda match: int(match[2]))]
        elif len(keys) > 1:
            both = shlex.quote(f"data.{kind}_key=[{','.join(names)}]")
            raise SampleError(f"has {kind}s in {' and '.join(names)}; say which the model sees, as in {both}")
        else:
            row.notes.append(f"take their {kind} from {names[0]}")
    return {key: row.fields.pop(key) for key in keys}
