"""Make messages of a flat row: find its question, its options and its answer."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import FOR_PROMPTS, SampleError
from vlmkit.data.readers.media_columns import MEDIA_COLUMNS
from vlmkit.data.readers.messages import is_chat, is_message, is_one_part, role_of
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
QUESTIONS = ("question", "query", "prompt", "instruction", "problem")
_ANSWERS = ("answer", "answers", "response", "output", "completion", "solution")
_CAPTIONS = ("caption", "captions", "text")
_CHOICES = ("label", "answer_idx", "answer_index", "correct_choice_idx", "correct_answer", "correct_option")
_VOTERS = 10  # As in VQA.
_VOTED = {"answers", "answer_weights"}  # With these, a list holds rival answers and not the parts of one.
_USUAL = {*CHAT_KEYS, *QUESTIONS, *_ANSWERS, *_CAPTIONS, *OPTION_KEYS, *MEDIA_COLUMNS, "label"}
_BESIDE_MEDIA = {*MEDIA_COLUMNS, *ID_KEYS, "fps", "system", "video_start", "video_end"}
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
COMPLETED = "prompt and completion"
REPLACED = "have data.prompt in place of their own question"


def table_hints(data: DataConfig) -> TableHints:
    keys = (data.question_key, data.answer_key, data.image_key, data.video_key, data.options_key, data.ignore_keys)
    typed = {plain_key(name) for key in keys for name in as_list(key)}
    return TableHints(frozenset(_USUAL | typed | shown_columns(data.prompt)), data.subset)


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


def has_own_question(fields: Mapping[str, Any], prompt: str | None) -> bool:
    """One that the prompt would replace, and not take in."""
    filled = {plain_key(key) for key, value in fields.items() if not is_empty(value)}
    return not (filled - shown_columns(prompt)).isdisjoint((*CHAT_KEYS, *QUESTIONS))


def flat_messages(row: Row, data: DataConfig, needs_answer: bool) -> tuple[str, list[Any]]:
    """Return the row's format, and its messages."""
    own_question = _question(row, data)
    answer = named_answer(row, data.answer_key) if data.answer_key else _usual_answer(row, data.prompt)
    options = take_options(row, data.options_key, answer)
    question: Any = (
        filled_prompt(data.prompt, row, options) if data.prompt and not is_chat(own_question) else own_question
    )
    is_described = answer is None and own_question is None  # Then a caption or a class serves as the answer.
    if answer is None and not data.answer_key:
        answer = _other_answer(row, is_described, has_options=bool(options))
    if answer is None and needs_answer:
        raise _unclear(row, question, data)

    format_ = "columns under data.prompt" if data.prompt and own_question is None else "question and answer"
    if question is None:
        if answer is None and not _is_media_alone(row):
            advice = 'write {"prompt": "What is it?", "image": "a.jpg"}, or set data.prompt'
            raise SampleError(f"the keys {quoted(list(row.cells))} hold no prompt; {advice}")
        if not (is_described or data.answer_key):
            raise SampleError(f"has an answer but no question; set data.prompt or data.question_key. {row.shown()}")
        format_, question = "classes" if isinstance(answer, ClassName) else "captions", data.caption_prompt
    if isinstance(answer, list) and not (is_chat(answer) or (answer and all(map(is_one_part, answer)))):
        is_whole = _is_structure(answer, row) or (not needs_answer and _is_for_a_reward(answer, row))
        is_voted = len(answer) > 1 and not is_whole
        format_ += " (the likeliest of several)" if is_voted else ""
        answer = Plain(as_json(answer)) if is_whole else _likeliest(answer, row, own_question is None)
    if options:
        format_ += " with options"
        question, answer = _with_options(question, answer, options, row, data)

    answered = [] if answer is None else answer_messages(answer)
    if is_chat(question):
        return COMPLETED, [{**turn, "loss": False} for turn in question] + answered
    is_whole_chat = answered and role_of(answered[0]) in ("user", "system")  # As a chosen answer often is.
    return format_, answered if is_whole_chat else [_said("user", question), *answered]


def answer_messages(answer: Any) -> list[Any]:
    return answer if is_chat(answer) else [answer if is_message(answer) else _said("assistant", answer)]


def _said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _question(row: Row, data: DataConfig) -> Any:
    if data.question_key:
        question = row.named(data.question_key, "data.question_key")
        if question is None:
            raise SampleError(f"has nothing in data.question_key; add it. {row.shown()}")
    else:
        typed = {*map(plain_key, as_list(data.answer_key)), *shown_columns(data.prompt)}
        usual = tuple(key for key in QUESTIONS if key in row.fields and key not in typed)
        if data.prompt and usual and not is_chat(row.fields[usual[0]]):
            row.set_aside |= {key: row.fields.pop(key) for key in usual}
            row.notes.append(REPLACED)
            return row.set_aside[usual[0]]
        question = take_one(row.fields, usual, "choose one with data.question_key")
    if "instruction" in row.cells and isinstance(question, str) and row.fields.get("input"):  # Alpaca's two halves.
        return f"{question}\n{as_text(row.fields.pop('input'))}"
    return listed if is_chat(listed := maybe_list(question)) else question


def shown_columns(prompt: str | None) -> set[str]:
    return set(map(plain_key, _PLACEHOLDER.findall(prompt))) if prompt else set()


def named_answer(row: Row, answer_key: str | list[str]) -> Any:
    if isinstance(answer_key, str):
        return _rivals(plain_key(answer_key), row.named(answer_key, "data.answer_key"))
    values = [row.named(name, "data.answer_key") for name in answer_key]
    if all(map(is_empty, values)):
        return None
    return Plain(as_json({name: row.cells[plain_key(name)] for name in answer_key}))


def _rivals(key: str, value: Any) -> Any:
    """Under a plural name, a table keeps a list of texts as one text. An object there is no answer to learn."""
    if key not in ("answers", "captions"):
        return value
    if isinstance(value, dict):
        raise SampleError(f'"{key}" is the object {quoted(value)}; give a list of texts, or name it "answer" for JSON')
    listed = maybe_list(value)
    return listed if listed and isinstance(listed, list) and all(isinstance(each, str) for each in listed) else value


def _take_answer(row: Row, keys: Iterable[str]) -> Any:
    present = {key: _rivals(key, row.fields.pop(key)) for key in keys if key in row.fields}
    return take_one(present, tuple(present), "choose one with data.answer_key")


def _usual_answer(row: Row, prompt: str | None) -> Any:
    shown = shown_columns(prompt)
    return _take_answer(row, (key for key in _ANSWERS if key not in shown))


def _other_answer(row: Row, is_described: bool, has_options: bool) -> Any:
    """A label that is a number or a truth value is learnt only if the user names its column."""
    fields = row.fields
    answer = _take_answer(row, _CHOICES if has_options else _CAPTIONS if is_described else ())
    if is_described and "txt" in fields and answer in (None, fields["txt"]):  # A shard's JSON often repeats it.
        return fields.pop("txt")
    label = fields.get("label")
    is_name = is_described and isinstance(label, str) and not re.fullmatch(r"(?i)[-\d.]*|true|false", label)
    return ClassName(fields.pop("label")) if answer is None and (is_name or isinstance(label, ClassName)) else answer


def _is_media_alone(row: Row) -> bool:
    return bool(row.fields) and all(key in _BESIDE_MEDIA or row.finder.kind(value) for key, value in row.fields.items())


def _unclear(row: Row, question: Any, data: DataConfig) -> SampleError:
    if data.answer_key:
        return SampleError(f"has nothing in data.answer_key, so nothing is supervised; add it. {row.shown()}")
    left = [row.spelt(key) for key, value in row.fields.items() if key not in ID_KEYS and not row.finder.kind(value)]
    if not left and question is None and any(map(row.finder.kind, row.fields.values())):
        return SampleError(
            "has media but no answer; add a caption column, a .txt of the same name, or a folder for each class. "
            + row.shown()
        )
    keys = [] if question is not None else ["data.prompt=What is asked?"]
    keys.append(f"data.answer_key={left[-1] if left else 'COLUMN'}")
    several = f", or {shlex.quote('data.answer_key=[' + ','.join(left[-3:]) + ']')} for JSON" if left[1:] else ""
    fault = "its keys match no format" if question is None else "has a question but no answer, so nothing is supervised"
    asking = (
        "; data.question_key, or {COLUMN} in the prompt, asks with a column" if question is None and left[1:] else ""
    )
    prompts = "" if question is None else f". {FOR_PROMPTS}"
    return SampleError(
        f"{fault}. {row.shown()}. Say which is which, as in {shlex.join(keys)}{several}{asking}{prompts}"
    )


def _is_structure(answers: list[Any], row: Row) -> bool:
    """Whether a list is one answer, such as boxes with their labels."""
    are_nested = all(isinstance(each, dict | list) and "answer" not in each for each in answers)
    return bool(answers) and are_nested and not _VOTED.intersection(row.cells)


def _is_for_a_reward(answers: list[Any], row: Row) -> bool:
    """Such as a box, which only a user's function will read."""
    return all(map(is_number, answers)) and len(answers) > 1 and not _VOTED.intersection(row.cells)


def _likeliest(answers: list[Any], row: Row, is_caption: bool) -> str:
    """VQA sets list each annotator's answer. A tie goes to the first."""
    if len(answers) > 1 and not (is_caption or _VOTED.intersection(row.cells)):
        raise SampleError(
            f'the answer {quoted(answers)} is a list; write it as text, or name it "answers" to learn the commonest'
        )
    weights = maybe_list(row.fields.pop("answer_weights", None))
    is_weighted, weights = weights is not None, [1] * len(answers) if weights is None else weights
    if not isinstance(weights, list) or len(weights) != len(answers) or not all(map(is_number, weights)):
        raise SampleError('"answer_weights" must hold one number for each answer')
    votes, row.accepted = Counter[str](), answers
    for answer, weight in zip(answers, weights, strict=True):
        votes[as_text(answer.get("answer", answer) if isinstance(answer, dict) else answer)] += weight
    if is_weighted and min(weights, default=0) >= 0 < (total := sum(weights)) < math.inf:  # Scorers count repeats.
        row.accepted = [each for each, weight in votes.items() for _ in range(max(1, round(_VOTERS * weight / total)))]
    return votes.most_common(1)[0][0] if votes else ""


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
    is_place = row.cells.get("correct_choice_idx") is answer  # As Energon counts.
    is_in_words = not is_place and (text.strip() in options.texts or not text.strip().isdecimal())
    if is_listed and is_in_words and not data.prompt and data.choice_answer == "auto":
        return question, answer
    letter, how = options.chosen(text, "from0" if is_place else data.choice_answer)
    if how == "from0" and data.choice_answer == "auto" and not is_place:
        row.notes.append("have a number as the answer, taken to count the options from 0 (data.choice_answer)")
    return question, letter
