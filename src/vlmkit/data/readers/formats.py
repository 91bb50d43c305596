"""Recognise the format of one sample by its keys, and make a conversation of it."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vlmkit.base.text import counted
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import VIDEO, Conversation, Media, SampleError, Turn, TurnPart, Video, count_places
from vlmkit.data.readers.messages import IMAGE_NAME, MediaFinder, MessageReader, box_part, read_tools
from vlmkit.data.readers.record import Record, as_text, by_lower_key, is_number, quoted, take_one, unpacked

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("question", "query", "prompt", "instruction", "problem")
_ANSWERS = ("answer", "answers", "response", "output", "completion", "solution")
_CAPTIONS = ("caption", "captions", "text")
_VOTED = {"answers", "answer_weights"}  # With these, a list holds rival answers and not the parts of one.
_IMAGE_KEYS, _VIDEO_KEYS = ("images", "image"), ("videos", "video", "video_path", "frames")
_OTHER_IMAGE_KEYS = ("image_path", "image_paths", "image_file", "image_url", "img", "file_name", "filename")
_UNSUPPORTED = ("audio", "audios", "history", "chosen", "rejected", "rejected_response")
_BOX_UNITS = {"real": "pixels", "norm1": "fractions", "norm1000": "thousandths"}
_EXAMPLE = '{"messages": [{"role": "user", "content": "<image>What is it?"}, ...], "images": ["a.jpg"]}'


@dataclass(frozen=True)
class Parsed:
    sample: Conversation
    format: str
    unread_keys: list[str]


def parse(record: Record, media_root: str, data: DataConfig, needs_answer: bool = True) -> Parsed | None:
    """Return None for a sample that its dataset excludes."""
    if (raw := record.read()) is None:
        return None
    if not isinstance(raw.fields, dict):
        raise SampleError(f"{quoted(raw.fields)} is not a JSON object; a sample looks like {_EXAMPLE}")
    fields = by_lower_key(raw.fields)
    for key in _UNSUPPORTED:
        if fields.get(key):
            raise SampleError(f'"{key}" is not supported; a sample is one conversation, with images and videos')
    reader = MessageReader(MediaFinder(media_root, raw.parts))
    # A typed shard names its own fields.
    keys = (None, None) if raw.format else (data.question_key, data.answer_key)
    if not needs_answer:  # Prompts need not have the keys of the data that the model was trained on.
        keys = _if_present(keys[0], fields), _if_present(keys[1], fields)
    format_, messages = _messages(fields, *keys, data.caption_prompt, needs_answer)
    if system := take_one(fields, ("system", "system_prompt")):
        reader.add({"role": "system", "content": system})
    for message in messages:
        reader.add(message)
    turns = reader.turns
    if system and len(turns) > 1 and turns[1]["role"] == "system":
        raise SampleError('has both "system" and a system turn; keep one')

    images, videos = _media(fields, reader)
    if format_ == "conversations":
        _drop_mark_newlines(turns)
    _place(turns, len(images), len(videos))
    if format_.startswith("caption") and not (images or videos):
        raise SampleError(f'has a caption but names no image; add "image". A chat looks like {_EXAMPLE}')
    if not (images or videos):
        _refuse_unread_images(fields)
    _fill_objects(turns, fields)
    tools = read_tools(take_one(fields, ("tools", "functions")))
    sample = Conversation.of(turns, images, record.file, record.line, entry=record.entry, videos=videos, tools=tools)
    unread = [*fields, *reader.unread_keys]
    return Parsed(sample, raw.format or (f"{format_} with content parts" if reader.typed_parts else format_), unread)


def _if_present(key: str | None, fields: dict[str, Any]) -> str | None:
    return key if key and key.lower() in fields else None


def _messages(
    fields: dict[str, Any], question_key: str | None, answer_key: str | None, caption_prompt: str, needs_answer: bool
) -> tuple[str, list[Any]]:
    keys = list(fields)
    if key := next((key for key in _CHATS if key in fields), None):
        return "messages" if key == "messages" else "conversations", _listed(take_one(fields, _CHATS), key)
    if isinstance(pairs := fields.get("texts"), list) and all(isinstance(pair, dict) for pair in pairs):
        turns = [(role, pair.get(role)) for pair in fields.pop("texts") for role in ("user", "assistant")]
        return "user and assistant pairs", [{"role": role, "content": text} for role, text in turns]

    format_, question = "question and answer", _chosen(fields, question_key, _QUESTIONS, "data.question_key")
    if "instruction" in keys and isinstance(question, str) and fields.get("input"):  # Alpaca's two halves.
        question = f"{question}\n{as_text(fields.pop('input'))}"
    answer = _chosen(fields, answer_key, _ANSWERS, "data.answer_key")
    if answer is None and question is None:
        format_, answer = "captions", take_one(fields, _CAPTIONS, "choose one with data.answer_key")
    if answer is None and not needs_answer:
        if question is not None:
            return "question", question if _is_chat(question) else [{"role": "user", "content": question}]
        if keys and set(keys) <= {*_IMAGE_KEYS, *_VIDEO_KEYS, *_OTHER_IMAGE_KEYS, "id", "fps", "system"}:
            return "captions", [{"role": "user", "content": caption_prompt}]
        raise SampleError(
            f'the keys {quoted(keys)} hold no prompt; write {{"prompt": "What is it?", "image": "a.jpg"}}'
        )
    if answer is None and question is not None:
        raise SampleError("has a question but no answer, so nothing is supervised; add it, or set data.answer_key")
    if answer is None:
        raise SampleError(
            f"the keys {quoted(keys)} match no format; write {_EXAMPLE}, or set data.question_key and data.answer_key"
        )
    if question is None:
        if format_ != "captions" and not answer_key:
            raise SampleError("has an answer but no question; add it, or set data.question_key")
        format_, question = "captions", caption_prompt
    if _is_chat(question) and _is_chat(answer):
        return "prompt and completion", [{**turn, "loss": False} for turn in question] + answer
    if isinstance(answer, list):
        if len(answer) > 1 and not (format_ == "captions" or _VOTED.intersection(keys)):
            raise SampleError(
                f'the answer {quoted(answer)} is a list; write it as text, or name it "answers" to learn the commonest'
            )
        format_ += " (the likeliest of several)" if len(answer) > 1 else ""
        answer = _likeliest(answer, fields.pop("answer_weights", None))
    return format_, [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _chosen(fields: dict[str, Any], named: str | None, usual: tuple[str, ...], key: str) -> Any:
    if not named:
        return take_one(fields, usual, f"choose one with {key}")
    if named.lower() not in fields:
        raise SampleError(f'has no "{named}" among {quoted(list(fields))}; add it, or correct {key}')
    return fields.pop(named.lower())


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _listed(value: Any, key: str) -> list[Any]:
    messages = unpacked(value, key)
    columns = list(messages.values()) if isinstance(messages, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(messages, row, strict=True)) for row in zip(*columns, strict=True)]  # A list for each key.
    if not isinstance(messages, list):
        raise SampleError(f'"{key}" is not a list; a sample looks like {_EXAMPLE}')
    return messages


def _likeliest(answers: list[Any], weights: Any) -> str:
    """VQA sets list each annotator's answer. A tie goes to the first."""
    weights = [1] * len(answers) if weights is None else weights
    if not isinstance(weights, list) or len(weights) != len(answers) or not all(map(is_number, weights)):
        raise SampleError('"answer_weights" must hold one number for each answer')
    votes: Counter[str] = Counter()
    for answer, weight in zip(answers, weights, strict=True):
        votes[as_text(answer.get("answer", answer) if isinstance(answer, dict) else answer)] += weight
    return votes.most_common(1)[0][0] if votes else ""


def _media(fields: dict[str, Any], reader: MessageReader) -> tuple[list[Media], list[Video]]:
    finder, listed_videos = reader.finder, take_one(fields, _VIDEO_KEYS)
    listed = take_one(fields, _IMAGE_KEYS)
    if not (listed or listed_videos or reader.images or reader.videos):
        listed = take_one(fields, _OTHER_IMAGE_KEYS) or [name for name in finder.parts if IMAGE_NAME.search(name)]
    images = [finder.media(value) for value in _as_list(listed)]
    named = _as_list(listed_videos)
    if named and all(isinstance(value, str) and IMAGE_NAME.search(value) for value in named):
        named = [named]  # The frames of one video.
    fps = fields.pop("fps", None) if any(isinstance(value, list) for value in named) else None
    videos = [finder.video(value, fps) for value in named]
    for kind, inline, beside in (("images", reader.images, images), ("videos", reader.videos, videos)):
        if inline and beside and inline != beside:
            raise SampleError(f'names {kind} inside its messages and others in "{kind}"; keep one way')
    return reader.images or images, reader.videos or videos


def _refuse_unread_images(fields: dict[str, Any]) -> None:
    """Or a question about a picture would be learnt without it."""
    for key, value in fields.items():
        if any(isinstance(name, str) and "." in name and IMAGE_NAME.search(name) for name in _as_list(value)):
            raise SampleError(f'names an image in "{key}", which is not read; rename that key to "image", or remove it')


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _drop_mark_newlines(turns: list[Turn]) -> None:
    """LLaVA sets a mark on a line of its own. The line break belongs to the format, and no prompt would have it."""
    for turn in turns:
        parts = turn["parts"]
        for place, part in enumerate(parts):
            if isinstance(part, str) and place and not isinstance(parts[place - 1], str):
                parts[place] = part = part.removeprefix("\n")
            if isinstance(part, str) and place + 1 < len(parts) and not isinstance(parts[place + 1], str):
                parts[place] = part.removesuffix("\n")
        turn["parts"] = [part for part in parts if part != ""]


def _place(turns: list[Turn], images: int, videos: int) -> None:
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
            raise SampleError(f"has {found}; give each {kind} one mark in a user turn")


def _fill_objects(turns: list[Turn], fields: dict[str, Any]) -> None:
    """Put the boxes and names in "objects" where the <bbox> and <ref-object> marks are."""
    if "objects" not in fields:
        return
    marks = re.compile("(<bbox>|<ref-object>)")
    pieces = [
        [piece for part in turn["parts"] for piece in (marks.split(part) if isinstance(part, str) else [part])]
        for turn in turns
    ]
    counts = {mark: sum(each.count(mark) for each in pieces) for mark in ("<bbox>", "<ref-object>")}
    if not any(counts.values()):
        return
    objects = unpacked(fields.pop("objects"), "objects")
    if not isinstance(objects, dict):
        raise SampleError('"objects" must look like {"bbox": [[x1, y1, x2, y2]], "ref": ["a cat"]}')
    boxes, kind = _as_list(objects.get("bbox")), str(objects.get("bbox_type") or "real")
    owners = _as_list(objects.get("image_id")) or [0] * len(boxes)
    if kind not in _BOX_UNITS:
        raise SampleError(f'"bbox_type" is {quoted(kind)}; use real for pixels, norm1 or norm1000')
    if len(owners) != len(boxes) or (boxes and not objects.get("image_id") and count_places(turns, None) > 1):
        raise SampleError('"objects" needs an "image_id" for each box, to say which image it is of, counted from 0')
    fillings: dict[str, list[TurnPart]] = {
        "<bbox>": [box_part(box, owner, _BOX_UNITS[kind]) for box, owner in zip(boxes, owners, strict=True)],
        "<ref-object>": [as_text(name) for name in _as_list(objects.get("ref"))],
    }
    for mark, count in counts.items():
        if count != len(fillings[mark]) and (count or mark == "<bbox>"):
            raise SampleError(f'has {count} {mark} marks but "objects" has {len(fillings[mark])}; make them agree')
    for turn, each in zip(turns, pieces, strict=True):
        filled = [fillings[piece].pop(0) if isinstance(piece, str) and piece in fillings else piece for piece in each]
        turn["parts"] = [part for part in filled if part != ""]
