"""Make messages of a flat row: find its question, its options and its answer, and the columns that hold its media."""

import re
import shlex
from collections import Counter
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import SampleError
from vlmkit.data.readers.finder import Kind
from vlmkit.data.readers.options import OPTION_KEYS, Options, take_options
from vlmkit.data.readers.record import (
    ClassName,
    Plain,
    TableHints,
    as_json,
    as_list,
    as_text,
    is_empty,
    is_number,
    maybe_list,
    plain_key,
    quoted,
    take_one,
)
from vlmkit.data.readers.row import Row

CHAT_KEYS = ("messages", "conversations", "conversation")
ID_KEYS = ("id", "question_id", "sample_id", "uid")
_QUESTIONS = ("question", "query", "prompt", "instruction", "problem")
_ANSWERS = ("answer", "answers", "response", "output", "completion", "solution")
_CAPTIONS = ("caption", "captions", "text")
_CHOICES = ("label", "answer_idx", "answer_index", "correct_choice_idx", "correct_answer", "correct_option")
_VOTED = {"answers", "answer_weights"}  # With these, a list holds rival answers and not the parts of one.
_IMAGE_KEYS, _VIDEO_KEYS = ("images", "image"), ("videos", "video", "video_path", "frames")
_OTHER_IMAGE_KEYS = ("image_path", "image_paths", "image_file", "image_url", "img", "file_name", "filename")
_USUAL = {*CHAT_KEYS, *_QUESTIONS, *_ANSWERS, *_CAPTIONS, *OPTION_KEYS, *_IMAGE_KEYS, *_VIDEO_KEYS, *_OTHER_IMAGE_KEYS}
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_NUMBERED_KEY = re.compile(r"(.*?)[ _-]?([0-9]{1,4})")


def table_hints(data: DataConfig) -> TableHints:
    keys = (data.question_key, data.answer_key, data.image_key, data.video_key, data.options_key, data.ignore_keys)
    typed = [*(name for key in keys for name in as_list(key)), *_PLACEHOLDER.findall(data.prompt or "")]
    return TableHints(frozenset({*_USUAL, "label", *map(plain_key, typed)}), data.subset)


def filled_prompt(prompt: str, row: Row, options: Options | None = None) -> list[str]:
    """Return the prompt's pieces. A cell's text is plain, so only the prompt's own marks count."""
    pieces = [""]
    for place, piece in enumerate(_PLACEHOLDER.split(prompt)):
        key = plain_key(piece)
        if place % 2 and key in row.cells:
            value = row.cells[key]
            text = options.lines() if options and key in OPTION_KEYS else _cell_text(value)
            pieces += [Plain(text), ""]
            if not row.finder.kind(value):
                row.fields.pop(key, None)
        elif place % 2:
            pieces[-1] += f"{{{piece}}}"
            if re.fullmatch(r"\w[\w ]*", piece):
                row.notes.append(f"have no column {piece}, so {{{piece}}} in data.prompt is text")
        else:
            pieces[-1] += piece
    return pieces


def _cell_text(value: Any) -> str:
    return "" if value is None else as_json(value) if isinstance(value, dict | list | bool) else as_text(value)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def flat_messages(row: Row, data: DataConfig, needs_answer: bool) -> tuple[str, list[Any]]:
    """Return the row's format, and its messages."""
    fields, format_ = row.fields, "question and answer"
    question = _question(row, data)
    answer = named_answer(row, data.answer_key) if data.answer_key else _usual_answer(row, data.prompt)
    options = take_options(row, data.options_key, answer)
    if answer is None and options:
        answer = take_one(fields, _CHOICES, "choose one with data.answer_key")
    own_question = question
    if data.prompt and not is_chat(question):
        question = filled_prompt(data.prompt, row, options)
    if answer is None and own_question is None and not data.answer_key:
        format_, answer = "captions", _caption(row)
    if answer is None and (isinstance(fields.get("label"), ClassName) or (own_question is None and _has_label(row))):
        format_, answer = "classes" if own_question is None else format_, fields.pop("label")

    if answer is None and needs_answer:
        raise _unclear(row, question, data)
    if question is None:
        if answer is None and not any(map(row.finder.kind, fields.values())) and not _names_media(row):
            advice = 'write {"prompt": "What is it?", "image": "a.jpg"}, or set data.prompt'
            raise SampleError(f"the keys {quoted(list(row.cells))} hold no prompt; {advice}")
        if answer is not None and format_ == "question and answer" and not data.answer_key:
            raise SampleError(f"has an answer but no question; set data.prompt or data.question_key. {row.shown()}")
        format_, question = "classes" if format_ == "classes" else "captions", data.caption_prompt
    elif data.prompt and own_question is None:
        format_ = "columns under data.prompt"
    if isinstance(answer, dict) and ("role" in answer or {"from", "value"} <= answer.keys()):
        answer = [{"role": answer.get("from"), **answer}]
    if isinstance(answer, list) and not is_chat(answer):
        answer, is_voted = _one_answer(answer, row, is_caption=own_question is None)
        format_ += " (the likeliest of several)" if is_voted else ""
    if options:
        format_ += " with options"
        question, answer = _with_options(question, answer, options, row, data)

    asked = [{**turn, "loss": False} for turn in question] if is_chat(question) else [_said("user", question)]
    if answer is None:
        return format_ if format_ == "captions" else "question", asked
    if not is_chat(answer):
        return format_, [*asked, _said("assistant", _answer_content(answer, row))]
    return "prompt and completion", answer if answer[0]["role"] in ("user", "system") else asked + answer


def _said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _question(row: Row, data: DataConfig) -> Any:
    if data.question_key:
        question = row.named(data.question_key, "data.question_key")
    else:
        typed = {plain_key(name) for name in (*as_list(data.answer_key), *_PLACEHOLDER.findall(data.prompt or ""))}
        usual = tuple(key for key in _QUESTIONS if key not in typed)
        if data.prompt and not any(is_chat(row.fields.get(key)) for key in usual):  # It takes their place.
            own = {key: row.fields.pop(key) for key in usual if key in row.fields}
            row.set_aside |= own
            return next(iter(own.values()), None)
        question = take_one(row.fields, usual, "choose one with data.question_key")
    if "instruction" in row.cells and isinstance(question, str) and row.fields.get("input"):  # Alpaca's two halves.
        return f"{question}\n{as_text(row.fields.pop('input'))}"
    return listed if is_chat(listed := maybe_list(question)) else question


def named_answer(row: Row, answer_key: str | list[str]) -> Any:
    if isinstance(answer_key, str):
        answer = row.named(answer_key, "data.answer_key")
        return maybe_list(answer) if plain_key(answer_key) in ("answers", "captions") else answer
    cells = {name: row.named(name, "data.answer_key") for name in answer_key}
    return None if all(map(is_empty, cells.values())) else Plain(as_json(cells))


def _usual_answer(row: Row, prompt: str | None) -> Any:
    """A column that the prompt shows is not the answer."""
    shown = set(map(plain_key, _PLACEHOLDER.findall(prompt or "")))
    if "answers" in row.fields:
        row.fields["answers"] = maybe_list(row.fields["answers"])
    return take_one(row.fields, tuple(key for key in _ANSWERS if key not in shown), "choose one with data.answer_key")


def _caption(row: Row) -> Any:
    fields = row.fields
    if "captions" in fields:
        fields["captions"] = maybe_list(fields["captions"])
    caption = take_one(fields, _CAPTIONS, "choose one with data.answer_key")
    if "txt" in fields and caption in (None, fields["txt"]):  # A shard's part, which its JSON often repeats.
        return fields.pop("txt")
    return caption


def _has_label(row: Row) -> bool:
    """A number or a truth value is learnt only if the user names its column."""
    label = row.fields.get("label")
    return isinstance(label, str) and not re.fullmatch(r"(?i)[-\d.]*|true|false", label)


def _names_media(row: Row) -> bool:
    return any(not is_empty(row.fields.get(key)) for key in (*_IMAGE_KEYS, *_VIDEO_KEYS, *_OTHER_IMAGE_KEYS))


def _unclear(row: Row, question: Any, data: DataConfig) -> SampleError:
    if data.answer_key:
        return SampleError(f"has nothing in data.answer_key, so nothing is supervised; add it. {row.shown()}")
    left = [row.spelt(key) for key, value in row.fields.items() if key not in ID_KEYS and not row.finder.kind(value)]
    if not left and question is None and any(map(row.finder.kind, row.fields.values())):
        return SampleError(
            f"has media but no answer; add a caption column, a .txt of the same name, or a folder for each class. {row.shown()}"
        )
    keys = [] if question is not None else ["data.prompt=What is asked?"]
    keys.append(f"data.answer_key={left[-1] if left else 'COLUMN'}")
    several = f", or {shlex.quote('data.answer_key=[' + ','.join(left[-3:]) + ']')} for JSON" if left[1:] else ""
    fault = "its keys match no format" if question is None else "has a question but no answer, so nothing is supervised"
    asking = (
        "; data.question_key, or {COLUMN} in the prompt, asks with a column" if question is None and left[1:] else ""
    )
    return SampleError(f"{fault}. {row.shown()}. Say which is which, as in {shlex.join(keys)}{several}{asking}")


def _one_answer(answers: list[Any], row: Row, is_caption: bool) -> tuple[Any, bool]:
    """Return it, and whether it won a vote. VQA sets list each annotator's answer. A tie goes to the first."""
    is_rival = bool(_VOTED.intersection(row.cells))
    if not is_rival and answers and all(isinstance(each, dict | list) and "answer" not in each for each in answers):
        return Plain(as_json(answers)), False
    if len(answers) > 1 and not (is_caption or is_rival):
        raise SampleError(
            f'the answer {quoted(answers)} is a list; write it as text, or name it "answers" to learn the commonest'
        )
    weights = maybe_list(row.fields.pop("answer_weights", None))
    weights = [1] * len(answers) if weights is None else weights
    if not isinstance(weights, list) or len(weights) != len(answers) or not all(map(is_number, weights)):
        raise SampleError('"answer_weights" must hold one number for each answer')
    votes: Counter[str] = Counter()
    for answer, weight in zip(answers, weights, strict=True):
        votes[as_text(answer.get("answer", answer) if isinstance(answer, dict) else answer)] += weight
    return votes.most_common(1)[0][0] if votes else "", len(answers) > 1


def _answer_content(answer: Any, row: Row) -> Any:
    if isinstance(answer, dict) and answer is row.cells.get("answers"):
        raise SampleError(
            f'"answers" is the object {quoted(answer)}; give a list of texts, or name it "answer" for JSON'
        )
    return answer


def _with_options(question: Any, answer: Any, options: Options, row: Row, data: DataConfig) -> tuple[Any, Any]:
    """A question that lists them itself stays as it is, and so does an answer to it in words."""
    if is_chat(question):
        raise SampleError("has options beside messages; write them into the question, or set data.ignore_keys")
    pieces = question if isinstance(question, list) else [question]
    is_listed = options.are_listed_in("".join(piece for piece in pieces if isinstance(piece, str)))
    if not is_listed:
        lines = f"\n{options.lines()}"
        question = question + lines if isinstance(question, str) else [*pieces, Plain(lines) if data.prompt else lines]
    if answer is None or isinstance(answer, Plain | dict | list) or data.choice_answer == "keep":
        return question, answer
    text = as_text(answer)
    if is_listed and not data.prompt and data.choice_answer == "auto" and not text.strip().isdecimal():
        return question, answer
    is_place = "correct_choice_idx" in row.cells and row.cells["correct_choice_idx"] is answer  # As Energon counts.
    letter, how = options.chosen(text, "from0" if is_place else data.choice_answer)
    if how == "from0" and data.choice_answer == "auto" and not is_place:
        row.notes.append("have a number as the answer, taken to count the options from 0 (data.choice_answer)")
    return question, letter


def media_columns(row: Row, data: DataConfig, has_inline: bool) -> tuple[dict[int, Any], list[Any]]:
    """Take the row's images, by the number that a mark would give them, and its videos."""
    fields, finder = row.fields, row.finder
    found: dict[str, dict[str, Any]] = {"image": {}, "video": {}}
    for kind, named, usual in (("image", data.image_key, _IMAGE_KEYS), ("video", data.video_key, _VIDEO_KEYS)):
        if named:
            found[kind] = {plain_key(name): row.named(name, f"data.{kind}_key") for name in as_list(named)}
        elif not (kind == "video" and re.fullmatch(r"\d+", str(fields.get("frames"))[:12])):  # A count of frames.
            found[kind] = _take_usual(row, usual)
        else:
            found[kind] = _take_usual(row, usual[:-1])
    if not (has_inline or data.image_key or data.video_key or any(map(_values, found.values()))):
        found["image"] = _take_usual(row, _OTHER_IMAGE_KEYS)
        if not found["image"]:
            found = {kind: _take_by_value(row, kind) for kind in ("image", "video")}
    images = found["image"]
    if not data.image_key and any(finder.kind(value) == "video" for value in images.values()) and not found["video"]:
        return {}, _values(images)
    if (data.image_key or data.video_key) and not (has_inline or any(map(_values, found.values()))):
        raise SampleError(f"has nothing in data.{'image' if data.image_key else 'video'}_key; add it. {row.shown()}")
    numbers = [_NUMBERED_KEY.fullmatch(key) for key in images]
    if images and all(numbers) and all(len(as_list(maybe_list(value))) < 2 for value in images.values()):
        by_number = {
            int(number[2]): _values({"": value})
            for number, value in zip(numbers, images.values(), strict=True)
            if number
        }
        if len(by_number) == len(images):
            return {number: own[0] for number, own in by_number.items() if own}, _videos(found["video"], row)
    return dict(enumerate(_values(images), 1)), _videos(found["video"], row)


def _values(columns: dict[str, Any]) -> list[Any]:
    """A struct that a table has filled with nulls is empty too."""
    return [each for value in columns.values() for each in as_list(maybe_list(value))]


def _videos(columns: dict[str, Any], row: Row) -> list[Any]:
    """A list of images is the frames of one video."""
    videos = []
    for listed in (as_list(maybe_list(value)) for value in columns.values()):
        are_frames = listed and all(_is_frame(each, row) for each in listed)
        videos += [listed] if are_frames else listed
    return videos


def _is_frame(value: Any, row: Row) -> bool:
    is_gif = (
        value[:4] == b"GIF8" if isinstance(value, bytes) else re.search(r"(?i)(^|\.)gif$|^data:image/gif", str(value))
    )
    return not isinstance(value, list | dict) and row.finder.kind(value) == "image" and not is_gif


def _take_usual(row: Row, keys: tuple[str, ...]) -> dict[str, Any]:
    """A URL is where media came from, if the sample also holds them."""
    present = [key for key in keys if key in row.fields]
    values = _values({key: row.fields[key] for key in present})
    if values and all(map(row.finder.is_out_of_reach, values)) and any(_inside(row, "image") | _inside(row, "video")):
        return {}
    value = take_one(row.fields, keys, "choose one with data.image_key or data.video_key")
    return {} if is_empty(value) else {present[0]: value}


def _inside(row: Row, kind: Kind) -> dict[str, Any]:
    finder = row.finder
    return {
        key: value
        for key, value in row.fields.items()
        if finder.kind(value) == kind and finder.is_inside(as_list(value)[0])
    }


def _take_by_value(row: Row, kind: Any) -> dict[str, Any]:
    """Several columns go together only if they are numbered, or are the parts of a shard."""
    finder, fields = row.finder, row.fields
    columns = _inside(row, kind)
    if not (columns or _inside(row, "video" if kind == "image" else "image")):
        columns = {key: value for key, value in fields.items() if finder.kind(value) == kind}
        near = {key: value for key, value in columns.items() if not finder.is_out_of_reach(value)}
        columns = near or columns
    if not columns:
        return {}
    if not all(isinstance(value, str) and value in finder.parts for value in columns.values()):
        numbered = [match for key in columns if (match := _NUMBERED_KEY.fullmatch(key))]
        names = [row.spelt(key) for key in columns]
        if len(numbered) == len(columns) and len({match[1] for match in numbered}) == 1:
            columns = {match[0]: columns[match[0]] for match in sorted(numbered, key=lambda match: int(match[2]))}
        elif len(columns) > 1:
            both = shlex.quote(f"data.{kind}_key=[{','.join(names)}]")
            raise SampleError(f"has {kind}s in {' and '.join(names)}; say which the model sees, as in {both}")
        else:
            row.notes.append(f"take their {kind} from {names[0]}")
    return {key: fields.pop(key) for key in columns}
