"""Read a JSONL file of `messages`, with the paths of their `images`."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlmkit.data.conversation import Conversation, Problem, SampleError, Turn, conversation
from vlmkit.errors import InputError

IMAGE_MARK = "<image>"
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
# A sample's other keys are taken to be bookkeeping, such as an id. These would change what is learnt.
_UNSUPPORTED_KEYS = ("video", "videos", "audio", "audios", "tools", "system", "objects")
_EXAMPLE = '{"messages": [{"role": "user", "content": "<image>What is it?"}, ...], "images": ["a.jpg"]}'


def read_jsonl(path: Path, media_root: Path) -> Iterator[Conversation | Problem]:
    try:
        with path.open("rb") as stream:
            utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if utf16 else "utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                try:
                    yield conversation(*_parse(line, media_root), str(path), number)
                except SampleError as error:
                    yield Problem(str(path), number, str(error))
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _parse(line: str, media_root: Path) -> tuple[list[Turn], list[str]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        where = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise SampleError(f"not JSON ({where}); each line must be one whole JSON object") from None
    if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
        raise SampleError(f'no list of "messages"; a line looks like {_EXAMPLE}')
    for key in _UNSUPPORTED_KEYS:
        if record.get(key):
            raise SampleError(f'"{key}" is not supported; a sample holds "messages" and "images"')
    if record.get("images") and record.get("image"):
        raise SampleError('has both "images" and "image"; keep one')
    listed = record.get("images") or record.get("image") or []
    listed = listed if isinstance(listed, list) else [listed]
    inline: list[Any] = []
    turns = [_turn(message, inline) for message in record["messages"]]
    if inline and listed:
        raise SampleError('names images both inside its messages and in "images"; keep one way')
    images = [_image_path(name, media_root) for name in inline or listed]
    _place_images(turns, len(images))
    return turns, images


def _turn(message: Any, inline_images: list[Any]) -> Turn:
    if not isinstance(message, dict) or "role" not in message or "content" not in message:
        raise SampleError('each message needs a "role" and a "content"')
    role: Any = _ROLES.get(str(message["role"]).strip().lower())
    if role is None:
        raise SampleError(f"the role {message['role']!r} is not known; use system, user or assistant")
    if extra := [key for key, value in message.items() if key not in ("role", "content") and value is not None]:
        raise SampleError(f'"{extra[0]}" in a message is not supported; keep "role" and "content"')
    content = message["content"]
    parts: list[str | None] = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text":
            for piece in re.split(f"({IMAGE_MARK})", _text(part.get("text"))):
                parts += [None] if piece == IMAGE_MARK else [piece] if piece else []
        elif kind == "image":
            parts.append(None)
            inline_images += [part[key] for key in ("image", "path", "url") if part.get(key)]
        else:
            raise SampleError(f'a content part has the type {kind!r}; use "text" or "image"')
    if None in parts and role != "user":
        raise SampleError(f"the {role} turn holds an image or an {IMAGE_MARK} mark; move it to a user turn")
    return Turn(role=role, parts=parts)


def _text(value: Any) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise SampleError(f"the content {json.dumps(value)[:40]} is not text; put it in quotes")
    if re.search("[\ud800-\udfff]", value):
        raise SampleError("holds text that is not valid Unicode; save the file as UTF-8")
    return value


def _image_path(name: Any, media_root: Path) -> str:
    if not isinstance(name, str) or not name:
        raise SampleError(f"the image {json.dumps(name)[:40]} is not a path; give each image's path as text")
    if re.match(r"https?://|s3://|gs://|data:", name):
        raise SampleError(f"the image {name[:60]} is a URL, and training fetches nothing; save it and give its path")
    return str(media_root / name.replace("\\", "/"))


def _place_images(turns: list[Turn], count: int) -> None:
    marks = sum(turn["parts"].count(None) for turn in turns)
    first_user = next((turn for turn in turns if turn["role"] == "user"), None)
    if marks == 0 and first_user:
        first_user["parts"][:0] = [None] * count
    elif marks != count:
        raise SampleError(f"has {marks} {IMAGE_MARK} marks but {count} images; give each image one mark in a user turn")
