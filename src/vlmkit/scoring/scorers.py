"""The built-in scorers. Like a user's own, each is called as `f(prompts, completions, **columns)`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlmkit.base.text import THOUGHT_MARKS
from vlmkit.config.targets import named_function
from vlmkit.scoring import boxes, choices, fields, texts

Scorer = Callable[..., Sequence[float | None]]  # None is for a sample to which it does not apply.

_OPENS, _CLOSES = ("|".join(map(re.escape, marks)) for marks in zip(*THOUGHT_MARKS, strict=True))
_REASONING = re.compile(rf"(?s)\A(.*({_CLOSES})\s*|\s*({_OPENS}).*)")


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer. A chat template may have opened the reasoning for the model."""
    end = found.end() if (found := _REASONING.match(text)) else 0
    return text[:end], text[end:]


@dataclass(frozen=True)
class Mark:
    score: float | None
    parsed: bool | None = None  # None from a scorer that has nothing to parse.
    fields: Mapping[str, bool] = field(default_factory=dict)  # Whether each is right.


@dataclass(frozen=True)
class BuiltIn:
    judge: Callable[[str, str, Sequence[str]], Mark]  # Of a prompt, an answer and the accepted ones.

    def mark(self, prompt: str, completion: str, references: Sequence[str]) -> Mark:
        answer, *accepted = (split_reasoning(text)[1].strip() for text in (completion, *references))
        return self.judge(prompt, answer, accepted) if accepted else Mark(None)

    def __call__(
        self, prompts: Sequence[str], completions: Sequence[str], references: Sequence[Sequence[str]], **_: Any
    ) -> list[float | None]:
        return [self.mark(*each).score for each in zip(prompts, completions, references, strict=True)]


def _of_text(score: Callable[[str, Sequence[str]], float]) -> BuiltIn:
    return BuiltIn(lambda prompt, answer, references: Mark(score(answer, references)))


def _choice(prompt: str, answer: str, references: Sequence[str]) -> Mark:
    options = choices.options_in(prompt)
    wanted, given = {choices.picked(each, options) for each in references} - {None}, choices.picked(answer, options)
    return Mark(float(given in wanted), given is not None) if wanted else Mark(None)


def _json_fields(prompt: str, answer: str, references: Sequence[str]) -> Mark:
    accepted = [each for each in map(fields.fields_in, references) if each is not None]
    if not accepted:
        return Mark(None)
    if (given := fields.fields_in(answer)) is None:
        return Mark(0.0, False, dict.fromkeys(filter(None, accepted[0]), False))
    nearest = max(accepted, key=lambda wanted: fields.f1(given, wanted))
    right = {path: fields.is_right(path, given, nearest) for path in nearest if path}
    return Mark(fields.f1(given, nearest), True, right)


def _box_iou(prompt: str, answer: str, references: Sequence[str]) -> Mark:
    accepted = [each for each in map(boxes.boxes_in, references) if each is not None]
    if not accepted:
        return Mark(None)
    if (given := boxes.boxes_in(answer)) is None:
        return Mark(0.0, False)
    return Mark(max(boxes.matched_iou(given, wanted) for wanted in accepted), True)


SCORERS = {
    "exact_match": _of_text(texts.exact_match),
    "normalized_match": _of_text(texts.normalized_match),
    "choice": BuiltIn(_choice),
    "anls": _of_text(texts.anls),
    "relaxed_accuracy": _of_text(texts.relaxed_accuracy),
    "vqa_accuracy": _of_text(texts.vqa_accuracy),
    "cer": _of_text(texts.cer),
    "json_fields": BuiltIn(_json_fields),
    "box_iou": BuiltIn(_box_iou),
}


def load_scorer(key: str, target: str) -> Scorer:
    """`key` is the config's, which names `target`."""
    return SCORERS.get(target) or named_function(key, target)
