"""The options of a multiple-choice question: how they are shown, and which one an answer means."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from vlmkit.data.conversation import SampleError
from vlmkit.data.readers.record import as_text, is_empty, is_number, maybe_list, quoted, take_one, unpacked
from vlmkit.data.readers.row import Row

OPTION_KEYS = ("options", "choices", "candidates", "answer_choices", "answer_options")
OPTION_COLUMN = re.compile(r"(?!options$|choices$)(option|choice|opt|op|)[ _]?([a-z]|\d\d?)")
_LABEL_RUNS = (list(ascii_uppercase), list(map(str, range(26))), list(map(str, range(1, 27))))
_LETTERED = re.compile(r"(?s)\(?([A-Z])[.):]\s*(.+)")


@dataclass(frozen=True)
class Options:
    texts: list[str]
    labels: list[str]  # By which the data calls them: letters, or numbers.

    def lines(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def are_listed_in(self, question: str) -> bool:
        pairs = zip(ascii_uppercase, self.texts, strict=False)
        return all(re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question) for letter, text in pairs)

    def chosen(self, answer: str, reading: str) -> tuple[str, str]:
        """Return the letter of the option that an answer means, and how it was read, as `data.choice_answer` says."""
        readings = self._readings(answer.strip())
        if reading == "auto":
            is_numbered = self.labels[0].isdecimal()
            found = {
                how: place for how, place in readings.items() if how != "from1" and not (is_numbered and how == "from0")
            }
        else:
            found = {how: place for how, place in readings.items() if how == reading}
        if len(set(found.values())) == 1:
            how, place = next(iter(found.items()))
            return ascii_uppercase[place], how
        meanings = ", ".join(f"{how} for {quoted(self.texts[place])}" for how, place in readings.items())
        if found:
            raise SampleError(
                f"its answer {quoted(answer)} may mean several options; set data.choice_answer to {meanings}"
            )
        raise SampleError(
            f"its answer {quoted(answer)} is none of the options {quoted(self.texts)}; mend it, or set "
            f"data.choice_answer to {meanings + ', or ' if meanings else ''}keep to learn answers as they are"
        )

    def _readings(self, answer: str) -> dict[str, int]:
        """Return the place of the option that each way to read the answer gives."""
        readings, folded = {}, [text.casefold() for text in self.texts]
        if answer in self.texts or answer.casefold() in folded:
            readings["text"] = self.texts.index(answer) if answer in self.texts else folded.index(answer.casefold())
        label, spelt_out = answer.strip("().: "), _LETTERED.fullmatch(answer)
        if spelt_out and spelt_out[2].casefold() in folded:
            label = spelt_out[1]
        label = label if readings else label.upper()  # The option "a" is not the letter.
        for labels in (self.labels, ascii_uppercase[: len(self.texts)]):
            if label in list(labels):
                readings["letter"] = labels.index(label)
        if number := re.fullmatch(r"([0-9]{1,2})(\.0)?", answer):
            places = {"from0": int(number[1]), "from1": int(number[1]) - 1}
            readings |= {how: place for how, place in places.items() if 0 <= place < len(self.texts)}
        return readings


def take_options(row: Row, named: str | list[str] | None, answer: Any) -> Options | None:
    if isinstance(named, list):
        return _options([row.named(name, "data.options_key") for name in named], None)
    if named:
        return _of_value(row.named(named, "data.options_key"), named)
    if key := next((key for key in OPTION_KEYS if holds_options(row.fields.get(key))), None):
        return _of_value(take_one(row.fields, OPTION_KEYS, "choose one with data.options_key"), key)
    return _of_columns(row, answer)


def holds_options(value: Any) -> bool:
    """Of a key with such a name. An object may just as well hold settings."""
    if isinstance(value, dict):
        return "text" in value or (bool(value) and all(len(str(key)) == 1 for key in value))
    return isinstance(value, list | str) and not is_empty(value)


def _of_value(value: Any, key: str) -> Options | None:
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = unpacked(value, key)
    elif isinstance(value, str):
        value = [line.strip() for line in value.splitlines() if line.strip()]
    if not isinstance(value, dict):
        return _options(value if isinstance(value, list) else [value], None)
    if isinstance(value.get("text"), list):
        return _options(value["text"], maybe_list(value.get("label")))
    return _options(list(value.values()), list(value))


def _of_columns(row: Row, answer: Any) -> Options | None:
    """Such as option_1 and option_2. Plain A and B, with no C, count only if the answer could mean one of them."""
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in row.cells.items():
        if (match := OPTION_COLUMN.fullmatch(key)) and (key in row.fields or is_empty(value)):
            by_prefix[match[1]][match[2].upper()] = key
    for (prefix, keys), run in itertools.product(by_prefix.items(), _LABEL_RUNS):
        labels = list(itertools.takewhile(keys.__contains__, run))
        values = [row.fields.get(keys[label]) for label in labels]
        is_meant = prefix or (run[0] == "A" and (len(labels) > 2 or answer is None or answer in (*labels, *values)))
        is_lower = not prefix and all(row.spelt(keys[label]).islower() for label in labels)
        is_letter = str(answer).strip("().: ").upper() in labels
        if is_lower and answer is not None and not is_letter and all(str(each)[:1].isdigit() for each in values):
            continue  # A triangle's sides, say.
        if len(labels) > 1 and is_meant:
            return _options([row.fields.pop(keys[label], None) for label in labels], labels)
    return None


def _options(values: list[Any], labels: Any) -> Options | None:
    while values and is_empty(values[-1]):
        values = values[:-1]
    if not values:
        return None
    are_texts = all((isinstance(value, str) and value.strip()) or is_number(value) for value in values)
    if not (are_texts and 2 <= len(values) <= len(ascii_uppercase)):
        raise SampleError(
            f"its options {quoted(values)} are not a list of 2 to 26 texts; write them as one, "
            "or name the column in data.ignore_keys"
        )
    texts, letters = [as_text(value).strip() for value in values], list(ascii_uppercase[: len(values)])
    lettered = [match for text in texts if (match := _LETTERED.fullmatch(text))]
    if [match[1] for match in lettered] == letters:
        texts = [match[2] for match in lettered]
    has_labels = isinstance(labels, list) and len(labels) >= len(texts)
    return Options(texts, [str(label).upper() for label in labels[: len(texts)]] if has_labels else letters)
