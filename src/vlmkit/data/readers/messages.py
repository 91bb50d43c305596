"""Read a list of messages, in OpenAI's spelling or in ShareGPT's, and the media that they name."""

import base64
import json
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from vlmkit.data.conversation import VIDEO, Box, Media, SampleError, ShardPart, ToolCall, Turn, TurnPart, Video
from vlmkit.data.paths import is_url
from vlmkit.data.readers.record import as_text, by_lower_key, is_number, quoted, take_one, unpacked

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "tool_response", "function_response", "ipython"),
}
_ROLES: dict[str, Any] = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
# Other keys that we do not know are only reported. These sound as if they were meant to change what is learnt.
_MEANINGFUL = re.compile("loss|mask|weight|train|image|video|audio|calls?$|reasoning|think|pixels|resize|frames|fps")
IMAGE_NAME = re.compile(r"(^|\.)(jpe?g|png|webp|bmp|tiff?|ppm|avif)$|^data:image/", re.IGNORECASE)
_MARKS = re.compile("(<image>|<video>)")


@dataclass(frozen=True)
class MediaFinder:
    root: str
    parts: Mapping[str, ShardPart]

    def media(self, value: Any, kind: str = "image") -> Media:
        if isinstance(value, dict):  # As Hugging Face datasets and OpenAI's API write it.
            value = value.get("bytes") or value.get("path") or value.get("url") or value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str) or not value.strip():
            raise SampleError(f"the {kind} {quoted(value)} is not a path, a data URI or bytes; give its path")
        name = value.strip()
        if name in self.parts:
            return self.parts[name]
        if name.startswith("data:"):
            return _decoded_uri(name, kind)
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        if is_url(name):
            raise SampleError(
                f"the {kind} {quoted(name)} is a URL, and training fetches nothing; save it, give its path"
            )
        if re.match(r"[A-Za-z]:[\\/]", name):
            raise SampleError(f"the {kind} {name} is on a Windows drive; give its path from this file's folder")
        if len(name) > 4096:
            raise SampleError(f"the {kind} {quoted(name)} is no path; if it is base64, put data:;base64, before it")
        return posixpath.join(self.root, name.replace("\\", "/"))

    def video(self, value: Any, fps: Any) -> Video:
        if not isinstance(value, list):
            return Video(source=self.media(value, "video"), fps=None)
        if not value:
            raise SampleError("has a video with no frames; list them, or give a file")
        if fps is not None and not (is_number(fps) and 1e-6 < fps < 1e6):
            raise SampleError(f'"fps" is {quoted(fps)}; give the frames a second of the list, as a number above 0')
        return Video(source=[self.media(frame) for frame in value], fps=fps and float(fps))


def _decoded_uri(uri: str, kind: str) -> bytes:
    header, _, payload = uri.partition(",")
    try:
        if not header.endswith(";base64"):
            raise ValueError
        return base64.b64decode("".join(payload.split()) + "==", altchars=b"-_" if "_" in payload else None)
    except ValueError:
        raise SampleError(f"the {kind} {quoted(uri)} is not a whole base64 data URI; encode it again") from None


@dataclass
class MessageReader:
    """Collects the turns, and the media that they name themselves."""

    finder: MediaFinder
    turns: list[Turn] = field(default_factory=list)
    images: list[Media] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    typed_parts: bool = False
    unread_keys: set[str] = field(default_factory=set)

    def add(self, message: Any) -> None:
        fields = by_lower_key(message) if isinstance(message, dict) else {}
        spelling = take_one(fields, ("role", "from"))
        if spelling is None:
            raise SampleError(f'the message {quoted(message)} has no "role" and "content", or "from" and "value"')
        role = _ROLES.get(str(spelling).strip().lower())
        if role is None:
            raise SampleError(f"the role {quoted(spelling)} is not known; use system, user, assistant or tool")
        content = take_one(fields, ("content", "value", "text"))
        loss = _loss_switch(take_one(fields, ("loss", "weight", "train")))
        calls, reasoning = [], None
        if role == "call":
            calls, content = _calls(content), ""
        elif role == "assistant":
            calls = _calls(take_one(fields, ("tool_calls", "function_call")) or [])
            reasoning = take_one(fields, ("reasoning_content", "reasoning", "thinking"))
        elif loss:
            raise SampleError(f"a {role} turn asks for loss, but only assistant turns are supervised; remove that")
        self._report_rest(fields, f"a {role} message")
        if content is None and not calls:
            raise SampleError(f'a {role} message has no "content"; add it, or remove the message')

        parts = self._parts("" if content is None else content, role)
        if reasoning:  # Templates that know reasoning split it off again, and the others keep it.
            parts.insert(0, f"<think>\n{as_text(reasoning).strip()}\n</think>\n\n")
        if role == "call" and self.turns and self.turns[-1]["role"] == "assistant":
            turn = self.turns[-1]
        else:
            self.turns.append(turn := Turn(role="assistant" if role == "call" else role, parts=parts))
        if calls:
            turn["calls"] = turn.get("calls", []) + calls
        if loss is False and turn["role"] == "assistant":
            turn["loss"] = False

    def _parts(self, content: Any, role: str) -> list[TurnPart]:
        if role == "tool" and isinstance(content, dict | list) and not _is_typed(content):
            return [_as_json(content)]
        parts: list[TurnPart] = []
        if isinstance(content, list) or _is_typed(content):
            self.typed_parts = True
            for part in content if isinstance(content, list) else [content]:
                parts += self._typed(by_lower_key(part), role) if isinstance(part, dict) else _marked(part, role)
        else:
            parts = _marked(content, role)
        if role not in ("user", "tool") and (None in parts or VIDEO in parts):
            raise SampleError(f"the {role} turn holds an image, a video or an <image> mark; move it to a user turn")
        return parts

    def _typed(self, fields: dict[str, Any], role: str) -> list[TurnPart]:
        kind = fields.pop("type", None) or next((key for key in ("text", "image", "video") if key in fields), None)
        kind = re.sub("^(input|output)_|_url$", "", str(kind).strip().lower())
        parts: list[TurnPart]
        if kind == "text":
            parts = _marked(take_one(fields, ("text", "value", "content")), role)
        elif kind == "box":
            parts = [box_part(fields.pop("box", None), fields.pop("image", 0), fields.pop("units", "pixels"))]
        elif kind in ("image", "video"):
            named = take_one(fields, (kind, f"{kind}_url", "url", "path"))
            parts = [None if kind == "image" else VIDEO]
            if named and kind == "image":
                self.images.append(self.finder.media(named))
            elif named:
                fps = take_one(fields, ("fps", "sample_fps")) if isinstance(named, list) else None
                self.videos.append(self.finder.video(named, fps))
        else:
            raise SampleError(f"a content part has the type {quoted(kind)}; use text, image, video or box")
        self._report_rest(fields, f"a content part of type {kind}")
        return parts

    def _report_rest(self, fields: dict[str, Any], where: str) -> None:
        for key in (key for key, value in fields.items() if value not in ("", [])):
            if _MEANINGFUL.search(key):
                raise SampleError(f'"{key}" is not supported in {where}; remove it')
            self.unread_keys.add(key)


def box_part(values: Any, image: Any, units: Any) -> Box:
    if not isinstance(values, list) or not all(is_number(value) and abs(value) < 1e9 for value in values):
        raise SampleError(f"the box {quoted(values)} is not a list of numbers; write [x1, y1, x2, y2]")
    if not isinstance(image, int) or units not in ("pixels", "fractions", "thousandths"):
        raise SampleError("a box needs the number of its image, and units of pixels, fractions or thousandths")
    return Box(type="box", box=[float(value) for value in values], image=image, units=units)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool definitions in the form that chat templates take."""
    tools = unpacked(value or [], "tools")
    tools = [unpacked(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    wrapped = [
        tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
        for tool in tools
    ]
    if not all(isinstance(tool["function"], dict) and "name" in tool["function"] for tool in wrapped):
        raise SampleError('each of "tools" must be an object with a "name", or with a "function" that has one')
    return json.loads(_as_json(wrapped))


def _calls(value: Any) -> list[ToolCall]:
    listed = unpacked(value, "tool_calls")
    calls = []
    for call in listed if isinstance(listed, list) else [listed]:
        call = call.get("function", call) if isinstance(call, dict) else call
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise SampleError(f'the tool call {quoted(call)} has no "name"; give it one, and "arguments"')
        arguments = unpacked(call.get("arguments") or call.get("parameters") or {}, "arguments")
        if not isinstance(arguments, dict):
            raise SampleError(f"the arguments of the call to {call['name']} are not a JSON object; name each")
        calls.append(ToolCall(name=as_text(call["name"]), arguments=json.loads(_as_json(arguments))))
    return calls


def _as_json(value: Any) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=str))


def _is_typed(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and first.get("type") in ("text", "image", "image_url", "video", "video_url", "box")


def _marked(value: Any, role: str) -> list[TurnPart]:
    """<video> is also an HTML tag, so it is a mark only where a video could stand."""
    text = as_text(value)
    if "<" not in text:
        return [text] if text else []
    marks: dict[str, TurnPart] = {"<image>": None, "<video>": VIDEO} if role == "user" else {"<image>": None}
    return [marks.get(piece, piece) for piece in _MARKS.split(text) if piece]


def _loss_switch(value: Any) -> bool | None:
    switch = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}.get(str(value).lower())
    if switch is None and value is not None:
        raise SampleError(f"a turn's loss or weight is {quoted(value)}; it is a switch, so use true or false")
    return switch
