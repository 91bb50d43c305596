"""Read a list of messages, in OpenAI's spelling or in ShareGPT's, and the media that they name."""

import contextlib
import json
import re
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import VIDEO, Box, Media, SampleError, ToolCall, Turn, TurnPart, Video
from vlmkit.data.paths import is_url
from vlmkit.data.readers.finder import MediaFinder, decoded_base64
from vlmkit.data.readers.record import (
    CaptionPrompt,
    Plain,
    as_json,
    as_text,
    by_lower_key,
    is_empty,
    is_number,
    quoted,
    take_one,
    unpacked,
)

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
_PAIRS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"), ("question", "answer"))
_PART_TYPES = ("text", "image", "image_url", "video", "video_url", "box")
_PART_AS_TEXT = re.compile(r'\[?\s*\{.*"type"\s*:\s*"(text|image|video)', re.DOTALL)
_MARKS = re.compile("(<image>|<video>)")
_IMAGE_TAG = re.compile(r"<img>([^<>\n]+)</img>")
# What a call's turn says before the call: reasoning, and then any text up to a tag or to the JSON.
_BEFORE_CALL = re.compile(r"(?s)\s*(?:<think>(.*?)</think>)?(.*?)(?=<tool_call>|\[?\s*\{\s*[\"']|\Z)")
_CALL_TAG = re.compile(r"(?s)<tool_call>(.*?)</tool_call>")


class Mark(str):
    """`<image>` or `<video>` in a text. Whether it is a place for one is known only with the whole sample."""


@dataclass
class MessageReader:
    """Collects the turns, and the media that they name themselves."""

    finder: MediaFinder
    data: DataConfig
    ignored: Set[str]
    turns: list[Turn] = field(default_factory=list)
    images: list[Media] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    typed_parts: bool = False
    unread: list[tuple[str, Any]] = field(default_factory=list)  # Keys of messages, with their values to judge.
    set_aside: set[str] = field(default_factory=set)

    def add(self, message: Any) -> None:
        """Add a message, or a pair of a question and its answer."""
        if isinstance(message, list | tuple) and len(message) == 2:
            message = dict(zip(_PAIRS[0], message, strict=True))
        fields = by_lower_key(message) if isinstance(message, dict) else {}
        if (spelling := take_one(fields, ("role", "from"))) is not None:
            self._add_message(spelling, fields)
            return
        pair = next((pair for pair in _PAIRS if pair[0] in fields and (pair[1] in fields or len(fields) == 1)), None)
        if not pair:
            raise SampleError(f'the message {quoted(message)} has no "role" and "content", or "from" and "value"')
        if system := fields.pop("system", None):
            self._add_message("system", {"content": system})
        self._add_message("user", {"content": fields.pop(pair[0])})
        if pair[1] in fields:
            self._add_message("assistant", {"content": fields.pop(pair[1]), **fields})

    def _add_message(self, spelling: Any, fields: dict[str, Any]) -> None:
        role = _ROLES.get(str(spelling).strip().lower())
        if role is None:
            raise SampleError(f"the role {quoted(spelling)} is not known; use system, user, assistant or tool")
        content = take_one(fields, ("content", "value", "text"))
        loss = _loss_switch(take_one(fields, ("loss", "weight", "train")))
        calls, reasoning = list[ToolCall](), None
        if role == "call":
            reasoning, content, calls = _call_turn(content)
        elif role == "assistant":
            calls = _calls(take_one(fields, ("tool_calls", "function_call")) or [])
            reasoning = take_one(fields, ("reasoning_content", "reasoning", "thinking"))
        elif loss:
            raise SampleError(f"a {role} turn asks for loss, but only assistant turns are supervised; remove that")
        self._report_rest(fields, f"a {role} message", is_learnt=loss is not False)
        if content is None and not calls:
            raise SampleError(f'a {role} message has no "content"; add it, or remove the message')

        parts = self.parts("" if content is None else content, role)
        if reasoning:  # Templates that know reasoning split it off again, and the others keep it.
            parts.insert(0, f"<think>\n{as_text(reasoning).strip()}\n</think>\n\n")
        if role == "call" and self.turns and self.turns[-1]["role"] == "assistant":
            turn = self.turns[-1]
            turn["parts"] += ["\n", *parts] if parts and turn["parts"] else parts
        else:
            self.turns.append(turn := Turn(role="assistant" if role == "call" else role, parts=parts))
        if calls:
            turn["calls"] = turn.get("calls", []) + calls
        if loss is False and turn["role"] == "assistant":
            turn["loss"] = False

    def parts(self, content: Any, role: str) -> list[TurnPart]:
        content = _typed_in_text(content) if role == "user" else content
        if role == "tool" and isinstance(content, dict | list) and not _is_typed(content):
            return [_as_json(content)]
        if role == "assistant" and isinstance(content, dict) and not is_one_part(content):
            return [Plain(as_json(content))]
        parts: list[TurnPart] = []
        if isinstance(content, list) or _is_typed(content):
            self.typed_parts = True
            for given in content if isinstance(content, list) else [content]:
                part = decoded if isinstance(decoded := _typed_in_text(given), dict) else given
                parts += self._typed(by_lower_key(part), role) if isinstance(part, dict) else self._marked(part, role)
        else:
            parts = self._marked(content, role)
        if role not in ("user", "tool") and (None in parts or VIDEO in parts):
            raise SampleError(f"the {role} turn holds an image or a video; move it to a user turn")
        return parts

    def _typed(self, fields: dict[str, Any], role: str) -> list[TurnPart]:
        kind = fields.pop("type", None) or next((key for key in ("text", "image", "video") if key in fields), None)
        kind = re.sub("^(input|output)_|_url$", "", str(kind).strip().lower())
        parts: list[TurnPart]
        if kind == "text":
            text = as_text(take_one(fields, ("text", "value", "content")))
            parts = self._marked(Plain(text) if fields.pop("literal", False) else text, role)
        elif kind == "box":
            parts = [box_part(fields.pop("box", None), fields.pop("image", 0), fields.pop("units", "pixels"))]
        elif kind in ("image", "video"):
            named = _media_of_part(fields, kind)
            parts = [None if kind == "image" else VIDEO]
            if not is_empty(named) and kind == "image":
                self.images.append(self.finder.media(named))
            elif not is_empty(named):
                self.videos.append(self.finder.video(named, fields, is_part=True))
        else:
            raise SampleError(f"a content part has the type {quoted(kind)}; use text, image, video or box")
        self._report_rest(fields, f"a content part of type {kind}")
        return parts

    def _marked(self, value: Any, role: str) -> list[TurnPart]:
        """<video> is also an HTML tag, so it is a mark only where a video could stand."""
        text = self.data.caption_prompt if isinstance(value, CaptionPrompt) else as_text(value)
        if "<" not in text or isinstance(text, Plain):
            return [text] if text else []
        parts: list[TurnPart] = []
        marks, start = ("<image>", "<video>") if role == "user" else ("<image>",), 0

        def add_text(end: int) -> None:
            parts.extend(Mark(piece) if piece in marks else piece for piece in _MARKS.split(text[start:end]) if piece)

        for tag in _IMAGE_TAG.finditer(text) if role == "user" and not self.data.literal_marks else ():
            if self.finder.kind(tag[1]) or is_url(tag[1]):
                add_text(tag.start())
                self.images.append(self.finder.media(tag[1]))
                parts.append(None)
                start = tag.end()
        add_text(len(text))
        return parts

    def _report_rest(self, fields: dict[str, Any], where: str, is_learnt: bool = True) -> None:
        for key, value in fields.items():
            if is_empty(value):
                continue
            if _MEANINGFUL.search(key) and key not in self.ignored:
                raise SampleError(f'"{key}" is not supported in {where}; remove it, or name it in data.ignore_keys')
            if is_learnt and key not in self.ignored:
                self.unread.append((key, value))
            else:
                self.set_aside.add(key)


def role_of(message: dict[str, Any]) -> str | None:
    return _ROLES.get(str(message.get("role", message.get("from"))).strip().lower())


def is_message(value: Any) -> bool:
    """An object that is an answer may have a "role" too."""
    return isinstance(value, dict) and (role_of(value) is not None or {"role", "content"} <= value.keys())


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _media_of_part(fields: dict[str, Any], kind: str) -> Any:
    """Bare base64 stands under several names, and in Anthropic's form inside a `source`."""
    if isinstance(fields.get("source"), dict):
        fields |= {key: value for key, value in by_lower_key(fields.pop("source")).items() if key != "type"}
    encoded = take_one(fields, ("base64", f"{kind}_base64", "b64_json", "data", "bytes"))
    if is_empty(encoded):
        return take_one(fields, (kind, f"{kind}_url", "url", "path"))
    for key in ("mime_type", "media_type", "source_type"):  # The content tells the same.
        fields.pop(key, None)
    return decoded_base64(encoded, kind) if isinstance(encoded, str) else encoded


def _typed_in_text(content: Any) -> Any:
    """A table's column has one type, so it may keep content parts as JSON text."""
    if type(content) is str and content.endswith(("}", "]")) and _PART_AS_TEXT.match(content):
        with contextlib.suppress(SampleError):
            parsed = unpacked(content, "content")
            return parsed if all(map(is_one_part, parsed if isinstance(parsed, list) else [parsed])) else content
    return content


def is_one_part(value: Any) -> bool:
    """An object that is an answer may have a "type" too."""
    keys = {"type", "text", "value", "content", "box", "units", "index", "image", "image_url", "video", "url", "path"}
    if isinstance(value, dict) and value.get("type") == "text":  # With a box, it is a line that was read off a page.
        keys = {"type", "text", "value", "content", "index"}
    return isinstance(value, dict) and _is_typed(value) and {key for key in value if value[key] is not None} <= keys


def _call_turn(content: Any) -> tuple[str | None, str, list[ToolCall]]:
    """Return the reasoning, the text and the calls of a turn that holds a call."""
    before = _BEFORE_CALL.match(content) if isinstance(content, str) else None
    if not before or before.end() == len(content):
        return None, "", _calls(content)
    rest = content[before.end() :]
    if not rest.startswith("<tool_call>"):
        return before[1], before[2].strip(), _calls(rest)
    if (after := _CALL_TAG.sub("", rest).strip()) != "":
        raise SampleError(
            f"has the text {quoted(after)} after a tool call, or a tag left open; put text before the call"
        )
    return before[1], before[2].strip(), [call for block in _CALL_TAG.findall(rest) for call in _calls(block)]


def box_part(values: Any, image: Any, units: Any) -> Box:
    if not isinstance(values, list) or not all(is_number(value) and abs(value) < 1e9 for value in values):
        raise SampleError(f"the box {quoted(values)} is not a list of numbers; write [x1, y1, x2, y2]")
    if not isinstance(image, int) or units not in ("pixels", "fractions", "thousandths"):
        raise SampleError("a box needs the number of its image, and units of pixels, fractions or thousandths")
    return Box(type="box", box=[float(value) for value in values], image=image, units=units)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool definitions in the form that chat templates take."""
    if not (tools := unpacked(value or [], "tools")):
        return []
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
    return isinstance(first, dict) and first.get("type") in _PART_TYPES


def _loss_switch(value: Any) -> bool | None:
    switch = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}.get(str(value).lower())
    if switch is None and value is not None:
        raise SampleError(f"a turn's loss or weight is {quoted(value)}; it is a switch, so use true or false")
    return switch
