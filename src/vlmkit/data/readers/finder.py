"""Tell by a value whether it is media, and find what it names."""

import base64
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast
from urllib.parse import unquote

from PIL import Image

from vlmkit.data.conversation import Media, SampleError, Video, VideoSettings
from vlmkit.data.media.images import image_bytes
from vlmkit.data.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_url, natural_order, suffix_of
from vlmkit.data.readers.record import Unreadable, by_lower_key, is_empty, is_number, maybe_list, quoted, take_one

Kind = Literal["image", "video", "audio", "document"]

_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "image": IMAGE_SUFFIXES,
    "video": VIDEO_SUFFIXES,
    "audio": ("wav", "mp3", "flac", "ogg", "m4a", "opus"),
    "document": ("pdf", "svg", "dcm"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_SIGNATURES: dict[Kind, re.Pattern[bytes]] = {
    "image": re.compile(
        rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0|P[56]\s|....ftyp(avi|hei|hev|m[is]f1)"
    ),
    "audio": re.compile(rb"(?s)RIFF....WAVE|fLaC|ID3|OggS|....ftypM4A"),
    "video": re.compile(rb"(?s)....(ftyp|moov)|\x1aE\xdf\xa3|RIFF....AVI "),
    "document": re.compile(rb"%PDF"),
}
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/-]{24}")  # JPEG, PNG, GIF and WebP.
_HOLDERS = ("bytes", "path", "url")  # As Hugging Face datasets and OpenAI's API write media.
_LONGEST_PATH = 4096
SPAN_KEYS = {"video_start": ("video_start", "clip_start"), "video_end": ("video_end", "clip_end")}
_PART_KEYS = {
    "video_start": (*SPAN_KEYS["video_start"], "start", "start_time"),
    "video_end": (*SPAN_KEYS["video_end"], "end", "end_time"),
    "fps": ("fps", "sample_fps"),
    "max_pixels": ("max_pixels",),
    "max_frames": ("max_frames",),
}


def is_embedded(value: Any) -> bool:
    value = _held(value)
    if isinstance(value, str):
        return value.startswith("data:") or bool(_BASE64_IMAGE.match(value))
    return isinstance(value, bytes | Image.Image)


def _held(value: Any) -> Any:
    if isinstance(value, dict):
        value = next((value[key] for key in _HOLDERS if value.get(key)), value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclass(frozen=True)
class MediaFinder:
    root: str | None  # None where nothing but `parts` may be named.
    parts: Mapping[str, Media]
    unread: dict[str, Any] = field(default_factory=dict)  # Keys that it met beside a path.

    def kind(self, value: Any) -> Kind | None:
        """What a value holds or names, or the first of a list does."""
        value = _held(maybe_list(value))
        if isinstance(value, list):
            return next((self.kind(item) for item in value if not is_empty(item)), None)
        if isinstance(value, bytes):
            return next((kind for kind, signature in _SIGNATURES.items() if signature.match(value)), None)
        if not isinstance(value, str):
            return "image" if isinstance(value, Image.Image) else None
        if uri := re.match("data:(image|video|audio)/", value):
            return cast(Kind, uri[1])
        if _BASE64_IMAGE.match(value):
            return "image"
        if len(value) > _LONGEST_PATH or "\n" in (name := value.strip()):
            return None
        name = f".{name}" if name in self.parts else name.partition("?")[0] if is_url(name) else name
        return _KINDS.get(suffix_of(name))

    def is_inside(self, value: Any) -> bool:
        """Whether the sample itself holds it."""
        first = value[0] if isinstance(value, list) and value else value
        return is_embedded(first) or (isinstance(first, str) and first in self.parts)

    def is_out_of_reach(self, value: Any) -> bool:
        name = _held(value)
        is_remote = isinstance(name, str) and is_url(name) and not name.startswith("file:")
        return not self.is_inside(value) and (is_remote or self.root is None)

    def media(self, value: Any, kind: str = "image") -> Media:
        if isinstance(value, dict):
            self.unread.update((key, item) for key, item in by_lower_key(value).items() if key not in _HOLDERS)
        value = _held(value)
        if isinstance(value, Unreadable):
            raise SampleError(value.reason)
        if isinstance(value, bytes | Image.Image):
            return value if isinstance(value, bytes) else image_bytes(value)
        if not isinstance(value, str) or not value.strip():
            raise SampleError(f"the {kind} {quoted(value)} is not a path, a data URI or bytes; give its path")
        name = value.strip()
        if name in self.parts:
            return self.parts[name]
        if is_embedded(name):
            return decoded_base64(name, kind)
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        if is_url(name):
            raise SampleError(
                f"the {kind} {quoted(name)} is a URL, and training fetches nothing; save it, give its path"
            )
        if self.root is None:
            raise SampleError(
                f"the {kind} {quoted(name)} is no part of its sample; pack it there, or set data.media_root"
            )
        if re.match(r"[A-Za-z]:[\\/]", name):
            raise SampleError(f"the {kind} {name} is on a Windows drive; give its path from this file's folder")
        if len(name) > _LONGEST_PATH:
            raise SampleError(f"the {kind} {quoted(name)} is no path; if it is base64, put data:;base64, before it")
        return posixpath.join(self.root, name.replace("\\", "/"))

    def video(self, value: Any, beside: dict[str, Any], is_part: bool) -> Video:
        """Its settings are taken out of the keys `beside` it. A row's `fps` mostly just describes a file."""
        if isinstance(value, dict):
            own = by_lower_key(value)
            value, settings = _held(value), _settings(own, _PART_KEYS)
            self.unread.update((key, item) for key, item in own.items() if key not in _HOLDERS)
        else:
            settings = {}
        source = self._frames_or_file(value)
        keys = _PART_KEYS if is_part else SPAN_KEYS | ({"fps": ("fps",)} if isinstance(source, list) else {})
        settings = _settings(beside, keys) | settings
        if settings.get("video_start", 0) >= settings.get("video_end", float("inf")):
            raise SampleError('its video ends before it starts; make "video_end" the later time, in seconds')
        video = Video(source=source, fps=settings.pop("fps", None) if isinstance(source, list) else None)
        return {**video, "settings": cast(VideoSettings, settings)} if settings else video

    def _frames_or_file(self, value: Any) -> Media | list[Media]:
        if isinstance(value, list):
            if not value:
                raise SampleError("has a video with no frames; list them, or give a file")
            return [self.media(frame) for frame in value]
        source = self.media(value, "video")
        if not (isinstance(source, str) and os.path.isdir(source)):  # noqa: PTH112 - Path's raises for odd names.
            return source
        try:
            names = [name for name in os.listdir(source) if suffix_of(name) in IMAGE_SUFFIXES and name[0] != "."]  # noqa: PTH208
        except OSError as error:
            raise SampleError(f"the folder {source} cannot be listed ({error.strerror}); check it") from None
        if not names:
            raise SampleError(f"the video {source} is a folder with no images; put its frames there, or give a file")
        return [posixpath.join(source, name) for name in sorted(names, key=natural_order)]


def _settings(fields: dict[str, Any], keys: Mapping[str, tuple[str, ...]]) -> dict[str, float]:
    given = {name: take_one(fields, spellings) for name, spellings in keys.items()}
    return {name: _amount(name, value) for name, value in given.items() if not is_empty(value)}


def _amount(name: str, value: Any) -> float:
    """A table holds a number as text, and a time may be written as on a clock."""
    number, is_time = value, name in SPAN_KEYS
    if isinstance(value, str) and re.fullmatch(r"(\d+:){0,2}\d+([.,]\d+)?" if is_time else r"\d+(\.\d+)?", value):
        pieces = reversed(value.replace(",", ".").split(":"))
        number = sum(float(piece) * 60**place for place, piece in enumerate(pieces))
    least = 0 if is_time else 1e-6 if name == "fps" else 1
    if not (is_number(number) and least <= number < 1e9):
        wanted = "seconds from the video's start" if is_time else "a number above 0"
        raise SampleError(f'"{name}" is {quoted(value)}; give {wanted}')
    return int(number) if name.startswith("max_") else float(number)


def decoded_base64(text: str, kind: str) -> bytes:
    """Of a data URI, or of its content alone."""
    header, _, payload = text.partition(",") if text.startswith("data:") else (";base64", "", text)
    try:
        if not header.endswith(";base64"):
            raise ValueError
        altchars = b"-_" if "_" in payload or "-" in payload else None
        return base64.b64decode("".join(payload.split()) + "==", altchars=altchars)
    except ValueError:
        raise SampleError(f"the {kind} {quoted(text)} is not a whole base64 data URI; encode it again") from None
