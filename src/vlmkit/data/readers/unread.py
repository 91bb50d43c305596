"""Judge the keys of a sample that were not read. One that would change what is learnt makes the sample bad."""

import functools
import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import Conversation, SampleError
from vlmkit.data.readers.media_columns import MEDIA_COLUMNS
from vlmkit.data.readers.messages import is_chat
from vlmkit.data.readers.options import OPTION_COLUMN, OPTION_KEYS, holds_options
from vlmkit.data.readers.record import as_list, is_empty, is_number, maybe_list, plain_key, quoted
from vlmkit.data.readers.row import Row

_REJECTED = re.compile(
    r"(\w+_)?(rejected|dispreferred|losing|worse)(_\w+)?|(bad|negative|neg)_(answer|response|completion|output)s?"
    r"|(answer|response|completion|output)_(b|l|k|neg|negative|bad)"
)
_CHOSEN = re.compile(
    r"(\w+_)?chosen(_\w+)?|(preferred|winning|better)(_\w+)?|(answer|response|completion|output)_(a|w|j)"
)
# Names of verdicts, each of which is bad if it is false, true, or a mark of 0 or less.
_GOOD = re.compile(
    r"label|kto_(tag|label)|verdict|judge?ment|feedback|preference|thumbs?(_?up)?|quality"
    r"|(\w+_)?(good|correct(ness)?|valid|ok|accepted|approved|desirable|helpful|liked|passed|preferred|chosen|keep|vote|success)"
)
_BAD = re.compile(r"(\w+_)?(bad|wrong|incorrect|invalid|rejected|undesirable|hallucinat(ed|ion)|flagged|thumbs_?down)")
_MARK = re.compile(r"((answer|response|quality|human|judge|overall|final)_)?(score|reward|rating)")
_NO = re.compile(r"false|no|n|0|-1|negative|poor|low|down|fail(ed)?|invalid|reject")
_YES = re.compile(r"true|yes|y|1|x")
_CONDEMNED = re.compile(r"bad|wrong|incorrect|rejected|undesirable|hallucinated|thumbs?[ _-]?down|👎")
_MEDIA_NAME = re.compile(
    r"(image|img|photo|picture|video)s?([ _]?(ids?|name|url|uri|link|path|file|data|bytes|b(ase)?64|\d+))?"
)
_PROVENANCE = re.compile("id|key|name|source|orig|url|path|file")
_TAGS = re.compile("tag|keyword|label|categor|class|skill|topic|caption|object|word|token|id|type|lang|size|box|shape")
_DESCRIPTIVE = re.compile(f"answer|{_TAGS.pattern}")
_SPAN = re.compile(r"((video|clip)_)?(start|end)(_?(time|sec(onds?)?|s|frame))?")
_SPAN_PAIR = re.compile("time|span|segment|clip")
_LABELLED = re.compile(r"(\w+)_([a-z]|\d)")
_DEEPEST = 3


@dataclass(frozen=True)
class _Setting:
    """What an unread key is judged against."""

    row: Row
    sample: Conversation
    data: DataConfig
    needs_answer: bool

    def text(self, role: str) -> str:
        turns = (turn for turn in self.sample.turns if turn["role"] == role)
        return "\n".join("".join(part for part in turn["parts"] if isinstance(part, str)) for turn in turns)


def check_preferences(row: Row, data: DataConfig) -> None:
    """Once data.answer_key names the answer to learn, the user has said what is meant."""
    words = {key: _words(row.spelt(key)) for key in row.fields}
    rivals = [key for key, value in row.fields.items() if _could_be_rival(words[key]) and _is_answer(value)]
    chosen, rejected = (
        [key for key in rivals if _CHOSEN.fullmatch(words[key])],
        [key for key in rivals if _REJECTED.fullmatch(words[key])],
    )
    if (
        not rivals
        or (chosen and not rejected and chosen != ["chosen"])
        or set(map(plain_key, as_list(data.answer_key))) & set(row.cells)
    ):
        return
    way = f"data.answer_key={row.spelt(chosen[0])}" if chosen else _ignoring(rejected[0], data)
    raise SampleError(
        f"is preference data, as for DPO, with {' and '.join(map(row.spelt, rivals))}; add objective=dpo to "
        f"learn from both answers, or to learn the better one alone, add {way}"
    )


@functools.lru_cache(1024)
def _words(name: str) -> str:
    """Return `is_correct` for "isCorrect", "is-correct" and "Is correct?"."""
    return re.sub(r"\W+", "_", plain_key(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))).strip("_")


@functools.lru_cache(1024)
def _could_be_rival(key: str) -> bool:
    return bool(_CHOSEN.fullmatch(key) or _REJECTED.fullmatch(key))


def _is_answer(value: Any) -> bool:
    is_flag = isinstance(value, str) and value.lower() in ("true", "false", "yes", "no", "y", "n", "0", "1")
    return isinstance(value, str | list | dict) and not is_empty(value) and not is_flag


def check_unread(
    unread: Iterable[tuple[str, Any]], row: Row, sample: Conversation, data: DataConfig, needs_answer: bool
) -> None:
    setting = _Setting(row, sample, data, needs_answer)
    for key, value in unread:
        for (name, item), judge in itertools.product(_leaves(key, value, row), _JUDGES):
            if found := judge(name if judge in _BY_OWN_NAME else _words(row.spelt(name)), item, setting):
                (fault, way), where = found, f'"{name}"' if name == key else f'"{name}" of "{key}"'
                otherwise = f"or if it does not matter, add {_ignoring(key, data)}"
                raise SampleError(f"{fault} in {where}, which is not read; {way}, {otherwise}")


def _ignoring(key: str, data: DataConfig) -> str:
    return shlex.quote(f"data.ignore_keys=[{','.join([*as_list(data.ignore_keys), key])}]")


def _leaves(key: str, value: Any, row: Row, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the value, and what an object such as "metadata" holds."""
    if is_empty(value):
        return
    yield key, value
    if isinstance(value, dict) and depth < _DEEPEST and not row.finder.kind(value):
        for name, item in value.items():
            yield from _leaves(plain_key(name), item, row, depth + 1)


def _as_media(key: str, value: Any, setting: _Setting) -> tuple[str, str] | None:
    finder, sample, data = setting.row.finder, setting.sample, setting.data
    kind, has_media = finder.kind(value), bool(sample.images or sample.videos)
    if kind == "audio" or key in ("audio", "audios"):
        return "has audio", "vlmkit trains on images and videos, so remove it"
    if has_media and (data.image_key or data.video_key):
        return None
    if kind in ("image", "video") and (not has_media or _is_other_media(key, as_list(maybe_list(value))[0], setting)):
        return f"has {'an image' if kind == 'image' else 'a video'}", f"name all that the model sees in data.{kind}_key"
    if kind == "document" and re.search("source|orig|url", key):  # Where a text came from.
        return None
    if not has_media and (
        kind or finder.is_inside(value) or (_MEDIA_NAME.fullmatch(key) and not isinstance(value, bool))
    ):
        return (
            f"has no image, but {quoted(value)}",
            "give the path of an image or a video as data.image_key or data.video_key",
        )
    return None


def _as_span(key: str, value: Any, setting: _Setting) -> tuple[str, str] | None:
    if not (setting.sample.videos and setting.needs_answer):
        return None
    pair = maybe_list(value)
    is_pair = _SPAN_PAIR.search(key) and isinstance(pair, list) and len(pair) == 2 and all(map(is_number, pair))
    if is_pair or (_SPAN.fullmatch(key) and (is_number(value) or str(value)[:1].isdigit())):
        return "has what may be its video's span", 'name that "video_start" and "video_end", in seconds'
    return None


def _is_other_media(key: str, value: Any, setting: _Setting) -> bool:
    """Datasets also record where their images came from: a URL, or a name that the file had."""
    finder, used = setting.row.finder, setting.sample.media()
    if finder.is_out_of_reach(value):
        return False
    try:
        media = finder.media(value)
    except SampleError:
        return False
    if not isinstance(media, str):
        return media not in used
    names = {posixpath.basename(each) for each in used if isinstance(each, str)}
    is_own_name = posixpath.basename(media) in names if names else key in (*MEDIA_COLUMNS, "id", "name", "path", "file")
    if media in used or (_PROVENANCE.search(key) and is_own_name):
        return False
    return os.path.isfile(media) or not (_PROVENANCE.search(key) or " " in posixpath.basename(media))  # noqa: PTH113


def _as_options(key: str, value: Any, setting: _Setting) -> tuple[str, str] | None:
    listed, column = maybe_list(value), OPTION_COLUMN.fullmatch(key)
    is_column = column and (
        column[1] or (key == "b" and "a" in setting.row.fields and re.fullmatch("[A-Za-z]", setting.text("assistant")))
    )
    answer = setting.text("assistant").strip()
    is_label = len(answer) == 1 and answer != str(value).strip()
    if (labelled := _LABELLED.fullmatch(_words(key))) and is_label and labelled[2] == answer.lower():  # "Answer B"
        is_column = is_column or not is_number(value)
    if (key in OPTION_KEYS and holds_options(listed)) or is_column:
        items = list(listed.values()) if isinstance(listed, dict) else as_list(listed)
    elif isinstance(listed, list) and _may_be_options(key, listed, answer) and _picks_from(listed, setting):
        items = listed
    else:
        return None
    asked = setting.text("user")
    if all(str(item).strip() in asked for item in items):
        return None
    return "has what look like options", "write them into the question, or in a flat row name them as data.options_key"


def _may_be_options(key: str, listed: list[Any], answer: str) -> bool:
    """Tags and numbers are none, unless the answer is a bare letter that is not among them."""
    is_letter = len(answer) == 1 and answer in ascii_uppercase and answer not in listed
    if is_letter and not _TAGS.search(key):
        return all(isinstance(item, str) or is_number(item) for item in listed)
    return not _DESCRIPTIVE.search(key) and all(isinstance(item, str) for item in listed)


def _picks_from(listed: list[Any], setting: _Setting) -> bool:
    """Whether these are distinct, and the answer is one of them, or its letter or its number."""
    if not 2 <= len(listed) <= len(ascii_uppercase):
        return False
    ways = {*listed, *ascii_uppercase[: len(listed)], *map(str, range(len(listed) + 1))}
    return (
        len(set(listed)) == len(listed)
        and setting.text("assistant").strip() in ways
        and not setting.row.finder.kind(listed)
    )


def _as_rival(key: str, value: Any, setting: _Setting) -> tuple[str, str] | None:
    if setting.needs_answer and not setting.data.answer_key and is_chat(maybe_list(value)):
        return "has other messages, such as a rejected answer or earlier turns,", 'name earlier turns "history"'
    return None


def _is_lowest(key: str, mark: str) -> bool:
    """Stars start at 1. Any other score may lie on any scale."""
    return (
        bool(_NO.fullmatch(mark))
        or (key.endswith("rating") and mark == "1")
        or (key.endswith("reward") and mark[:1] == "-")
    )


def _as_verdict(key: str, value: Any, setting: _Setting) -> tuple[str, str] | None:
    if (
        not setting.needs_answer
        or not isinstance(value, str | int | float)
        or len(said := str(value).strip().lower()) > 16
    ):
        return None
    said = said.removesuffix(".0")
    is_bad = (
        _CONDEMNED.fullmatch(said)
        or (_NO.fullmatch(said) and _GOOD.fullmatch(key))
        or (_YES.fullmatch(said) and _BAD.fullmatch(key))
        or (_MARK.fullmatch(key) and _is_lowest(key, said))
    )
    is_the_answer = (
        is_bad and not isinstance(value, bool) and re.match(rf"{re.escape(said)}\b", setting.text("assistant").lower())
    )
    if not is_bad or is_the_answer:
        return None
    return (
        f"has {quoted(value)}, which may mark its answer as bad,",
        "remove such samples or skip them with data.on_error=skip",
    )


# Each returns what a value looks like and the way out, or None if it is harmless.
_JUDGES = (_as_media, _as_span, _as_options, _as_rival, _as_verdict)
_BY_OWN_NAME = (_as_media, _as_options)  # They look a key up among the row's.
