"""Recognise the format of one sample by its keys, and make a conversation of it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from vlmkit.config.objectives import CHATS, Wanted
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import Conversation, Media, SampleError, Turn, Video, is_supervised
from vlmkit.data.readers import marks
from vlmkit.data.readers.columns import (
    CHAT_KEYS,
    COMPLETED,
    ID_KEYS,
    REPLACED,
    answer_messages,
    filled_prompt,
    flat_messages,
    named_answer,
    shown_columns,
)
from vlmkit.data.readers.finder import MediaFinder
from vlmkit.data.readers.for_scorers import for_scorers
from vlmkit.data.readers.media_columns import MEDIA_COLUMNS, take_media
from vlmkit.data.readers.messages import MessageReader, is_message, read_tools, role_of
from vlmkit.data.readers.pairs import as_pair, sides
from vlmkit.data.readers.record import (
    RawSample,
    Record,
    as_list,
    by_lower_key,
    is_empty,
    maybe_list,
    plain_key,
    quoted,
    take_one,
    unpacked,
)
from vlmkit.data.readers.row import Row
from vlmkit.data.readers.unread import check_preferences, check_unread

PROMPT_KEY = "made_with_prompt"  # In our own shards: the data.prompt that their turns hold already.
_COLUMN_KEYS = ("question_key", "answer_key", "image_key", "video_key", "options_key")
_SIDE = Wanted(needs_answer=False)  # Of a pair, whose other keys may well hold verdicts.
_EXAMPLE = '{"messages": [{"role": "user", "content": "<image>What is it?"}, ...], "images": ["a.jpg"]}'


@dataclass(frozen=True)
class Parsed:
    sample: Conversation
    format: str
    unread_keys: list[str]


def reading_keys(data: DataConfig) -> list[Any]:
    """All of the data keys that decide what sample a record gives."""
    names = (
        *_COLUMN_KEYS,
        "rejected_key",
        "ignore_keys",
        "subset",
        "prompt",
        "caption_prompt",
        "choice_answer",
        "literal_marks",
    )
    return [getattr(data, name) for name in names]


def id_of(record: Record) -> tuple[str, Any] | None:
    """Return the key that holds a sample's own id, and the id, as JSON can hold it."""
    try:
        raw = record.read()
        fields = by_lower_key(raw.fields) if raw and isinstance(raw.fields, dict) else {}
    except SampleError:
        return None
    key = next((key for key in ID_KEYS if key in fields), None)
    return (key, json.loads(json.dumps(fields[key], default=str))) if key else None


def parse(record: Record, media_root: str, data: DataConfig, wanted: Wanted = CHATS) -> Parsed | None:
    """Return None for a sample that its dataset excludes."""
    if (raw := record.read()) is None:
        return None
    if not isinstance(raw.fields, dict):
        raise SampleError(f"{quoted(raw.fields)} is not a JSON object; a sample looks like {_EXAMPLE}")
    if wanted.kind == "pairs":
        chosen, rejected = (_parsed(record, media_root, *side, _SIDE) for side in sides(raw, data))
        if chosen.format.startswith("captions"):
            raise SampleError("has two answers but no question; add one, or set data.question_key or data.prompt")
        return Parsed(as_pair(chosen.sample, rejected.sample), f"pairs of {chosen.format}", chosen.unread_keys)
    parsed = _parsed(record, media_root, raw, data, wanted)
    turns = parsed.sample.turns
    if wanted.kind == "prompts" and not wanted.needs_answer and not (turns and is_supervised(turns[-1])):
        turns.append(Turn(role="assistant", parts=[], open=True))
    return parsed


def _parsed(record: Record, media_root: str, raw: RawSample, data: DataConfig, wanted: Wanted) -> Parsed:
    needs_answer, ignored = wanted.needs_answer, {plain_key(key) for key in as_list(data.ignore_keys)}
    row = Row(raw, MediaFinder(None if raw.is_sealed and not data.media_root else media_root, raw.parts), ignored)
    data = _keys_for(row, raw, data, needs_answer)
    if needs_answer or wanted.kind == "prompts":
        check_preferences(row, data)
    reader = MessageReader(row.finder, data, ignored)
    format_, is_flat = _read_turns(row, reader, data, needs_answer)
    turns, scoring = reader.turns, for_scorers(row, raw)

    numbered, videos = _media(row, reader, data)
    row.notes += marks.settle_marks(turns, len(numbered), len(videos), data.literal_marks, is_flat)
    has_boxes = "objects" in row.fields  # They count the images as they are listed.
    images = list(numbered.values()) if has_boxes else marks.place_numbered(turns, numbered, data.literal_marks)
    if format_ == "conversations":
        marks.drop_mark_newlines(turns)
    marks.place_media(turns, len(images), len(videos))
    marks.fill_objects(turns, row.fields)
    marks.join_plain(turns)
    tools = read_tools(take_one(row.fields, ("tools", "functions")))
    others = {"entry": record.entry, "videos": videos, "tools": tools, "notes": row.notes, **scoring}
    sample = Conversation.of(turns, images, record.file, record.line, **others)

    unread = by_lower_key(raw.unread) | row.fields | row.finder.unread
    left = [*(pair for pair in unread.items() if not _is_part_in_use(pair[1], row, sample)), *reader.unread]
    check_unread([pair for pair in left if pair[0] not in ignored], row, sample, data, needs_answer)
    if is_flat and not (images or videos):
        _check_text_alone(row, raw, format_, data)
    format_ += " with content parts" if reader.typed_parts and not (is_flat and data.prompt) else ""
    return Parsed(sample, raw.format or format_, [*dict(left), *row.set_aside, *reader.set_aside])


def _check_text_alone(row: Row, raw: RawSample, format_: str, data: DataConfig) -> None:
    """Under one prompt for all, a row that lacks its image is a total, a remark or a mistake."""
    if format_.startswith(("caption", "class", "columns")) and not shown_columns(data.prompt) & row.cells.keys():
        raise SampleError(f"names no image, and has no question; add one, or set data.image_key. {row.shown()}")
    present = row.cells.keys() - set(map(plain_key, (*as_list(data.ignore_keys), *as_list(data.answer_key))))
    lacking = [key for key in map(plain_key, (*raw.media_columns, *MEDIA_COLUMNS)) if key in present]
    if lacking and data.prompt:
        raise SampleError(f"names no image in {row.spelt(lacking[0])}; add it, or remove the row. {row.shown()}")
    if data.prompt or any(row.cells[key] != [] for key in lacking):
        row.notes.append("have no image or video, and so are text alone")


def _is_part_in_use(value: Any, row: Row, sample: Conversation) -> bool:
    return isinstance(value, str) and value in row.finder.parts and row.finder.parts[value] in sample.media()


def _keys_for(row: Row, raw: RawSample, data: DataConfig, needs_answer: bool) -> DataConfig:
    """Return the keys that bear on this row.

    A typed shard names its own fields. A chat, or a prompt, need not have the columns of the flat rows beside it.
    """
    is_lenient = not needs_answer or any(key in row.fields for key in (*CHAT_KEYS, "texts"))
    idle: dict[str, Any] = {}
    for key in _COLUMN_KEYS:
        if not (names := set(map(plain_key, as_list(getattr(data, key))))):
            continue
        if raw.format or (is_lenient and not (names <= row.cells.keys() and names & row.fields.keys())):
            idle[key] = None
    if row.fields.pop(PROMPT_KEY, None) == data.prompt and data.prompt:
        idle["prompt"] = None
    return replace(data, **idle) if idle else data


def _read_turns(row: Row, reader: MessageReader, data: DataConfig, needs_answer: bool) -> tuple[str, bool]:
    """Return the format, and whether the row is flat."""
    fields, is_flat = row.fields, False
    if key := next((key for key in CHAT_KEYS if key in fields), None):
        format_ = "messages" if key == "messages" else "conversations"
        messages = _listed(take_one(fields, CHAT_KEYS), key)
    elif isinstance(pairs := maybe_list(fields.get("texts")), list) and all(isinstance(pair, dict) for pair in pairs):
        format_, messages = "user and assistant pairs", pairs
        del fields["texts"]
    else:
        format_, messages = flat_messages(row, data, needs_answer)
        is_flat = format_ != COMPLETED
    system, history = take_one(fields, ("system", "system_prompt")), fields.pop("history", None)
    if not is_empty(history):
        opening = sum(is_message(each) and role_of(each) == "system" for each in messages[:1])
        messages = [*messages[:opening], *_listed(history, "history"), *messages[opening:]]
    for message in messages:
        reader.add(message)
    turns = reader.turns
    if system and turns and turns[0]["role"] == "system":
        raise SampleError('has both "system" and a system turn; keep one')
    if system:
        turns.insert(0, Turn(role="system", parts=reader.parts(system, "system")))
    if not is_flat and data.answer_key and turns and turns[-1]["role"] != "assistant":
        for message in answer_messages(named_answer(row, data.answer_key)):
            reader.add(message)
    if not is_flat and data.prompt:
        _put_prompt(row, reader, data.prompt)
    return format_, is_flat


def _put_prompt(row: Row, reader: MessageReader, prompt: str) -> None:
    """In a chat it replaces the first user turn's text. The turn's media go first, unless it marks their places."""
    turns = reader.turns
    place = next((place for place, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if place == len(turns) or turns[place]["role"] != "user":
        turns.insert(place, Turn(role="user", parts=[]))
    own = turns[place]["parts"]
    parts = [part for piece in filled_prompt(prompt, row) for part in reader.parts(piece, "user")]
    places = [part for part in own if marks.is_place(part)]
    if len(places) < len(own):
        row.notes.append(REPLACED)
    turns[place]["parts"] = parts if any(map(marks.is_place, parts)) else places + parts


def _listed(value: Any, key: str) -> list[Any]:
    messages = unpacked(value, key)
    columns = list(messages.values()) if isinstance(messages, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(messages, row, strict=True)) for row in zip(*columns, strict=True)]  # A list for each key.
    if not isinstance(messages, list):
        raise SampleError(f'"{key}" is not a list; a sample looks like {_EXAMPLE}')
    return messages


def _media(row: Row, reader: MessageReader, data: DataConfig) -> tuple[dict[int, Media], list[Video]]:
    """Return the images by their numbers, and the videos."""
    finder, fields = row.finder, row.fields
    listed_images, listed_videos = take_media(row, data, has_inline=bool(reader.images or reader.videos))
    images = {number: finder.media(value) for number, value in listed_images.items()}
    videos, before = [], dict(fields)
    for value in listed_videos:  # The row's settings are each one's.
        videos.append(finder.video(value, left := dict(before), is_part=False))
        for key in before.keys() - left.keys():
            fields.pop(key, None)
    for kind, inline, beside in (
        ("images", reader.images, list(images.values())),
        ("videos", [video["source"] for video in reader.videos], [video["source"] for video in videos]),
    ):
        if inline and beside and inline != beside:
            raise SampleError(f'names {kind} inside its messages and others in "{kind}"; keep one way')
    return dict(enumerate(reader.images, 1)) or images, reader.videos or videos
