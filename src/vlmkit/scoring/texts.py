"""Scores of an answer's text against the accepted ones. docs/evaluation.md names the source of each definition."""

import re
import string
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

_ANLS_THRESHOLD, _RELAXED_SHARE, ENOUGH_VOTES = 0.5, 0.05, 3
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_VQA_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_VQA_NUMBERS = {"none": "0"} | {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
_ENDINGS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who you y'all",
    "'ll": "how it somebody someone something they what who why you y'all",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
}
_CONTRACTED = [stem + ending for ending, stems in _ENDINGS.items() for stem in stems.split()]
# Each, by the ways to write it with one apostrophe missing.
_VQA_CONTRACTIONS = {
    word[: mark.start()] + word[mark.end() :]: word
    for word in (*_CONTRACTED, "ma'am", "o'clock", "'twas", "y'all")
    for mark in re.finditer("'", word)
}


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(answer in references)


def normalized_match(answer: str, references: Sequence[str]) -> float:
    return float(normalized(answer) in map(normalized, references))


def normalized(text: str) -> str:
    """As SQuAD has it, but a text that would vanish, such as the option "A", keeps what it can."""
    plain = text.lower().translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", plain).split() or plain.split() or text.split())


def anls(answer: str, references: Sequence[str]) -> float:
    def plain(text: str) -> str:
        return " ".join(text.lower().split())

    distance = min(Levenshtein.normalized_distance(plain(answer), plain(each)) for each in references)
    return 1 - distance if distance < _ANLS_THRESHOLD else 0.0


def relaxed_accuracy(answer: str, references: Sequence[str]) -> float:
    def is_near(reference: str) -> bool:
        given, wanted = _number(answer), _number(reference)
        is_same = answer.lower() == reference.lower()
        return is_same or (given is not None and bool(wanted and abs(given - wanted) / abs(wanted) <= _RELAXED_SHARE))

    return float(any(map(is_near, references)))


def _number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    """The mean over each way to leave one annotator out. With too few for a full score, one match is enough."""
    given = _vqa_words(answer)
    votes = [_vqa_words(each) == given for each in references]
    if len(votes) <= ENOUGH_VOTES:
        return float(any(votes))
    return sum(min(1, (sum(votes) - own) / ENOUGH_VOTES) for own in votes) / len(votes)


def _vqa_words(text: str) -> list[str]:
    text = " ".join(text.split())
    has_long_number = re.search(r"\d,\d", text)
    marks = {mark: "" if has_long_number or f"{mark} " in text or f" {mark}" in text else " " for mark in _VQA_MARKS}
    words = re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(marks))).lower().split()
    return [
        _VQA_NUMBERS.get(word) or _VQA_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the")
    ]


def cer(answer: str, references: Sequence[str]) -> float:
    return min(Levenshtein.distance(answer, each) / max(1, len(each)) for each in references)
