"""Give answers to a config's scorers. Whatever a user's scorer does, the others' scores and the run go on."""

import copy
import logging
import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vlmkit.base.errors import one_line
from vlmkit.config.schema import EvalConfig
from vlmkit.scoring.names import PARSED, lower_is_better, scorer_targets
from vlmkit.scoring.scorers import BuiltIn, Scorer, load_scorer, split_reasoning
from vlmkit.scoring.texts import ENOUGH_VOTES

log = logging.getLogger(__name__)


@dataclass
class Answered:
    source: str
    prompt: str
    expected: str
    references: list[str]  # All the accepted answers.
    columns: dict[str, Any]
    completion: str  # With any reasoning.
    cut: bool
    scores: dict[str, float | None] = field(default_factory=dict)  # By the figure's name.
    errors: dict[str, str] = field(default_factory=dict)  # By the scorer's.
    votes: list[str] = field(default_factory=list)  # The answers that the sample lists, without `expected`.

    def texts(self) -> dict[str, Any]:
        (reasoning, answer), expected = split_reasoning(self.completion), split_reasoning(self.expected)[1]
        always = {"source": self.source, "prompt": self.prompt, "answer": answer, "expected": expected, "cut": self.cut}
        others = {"reasoning": reasoning, "references": self.references if self.references[1:] else None}
        return always | {key: value for key, value in (others | {"errors": self.errors}).items() if value}


class _WrongShape(Exception):
    pass


class Panel:
    def __init__(self, config: EvalConfig) -> None:
        self.scorers = {name: load_scorer("eval.scorers", target) for name, target in scorer_targets(config).items()}
        self._lower = lower_is_better(config)

    def score(self, answers: Sequence[Answered], column_names: Sequence[str] = ()) -> None:
        """A scorer gets each of `column_names`, also where none of these samples has it."""
        for name, scorer in self.scorers.items() if answers else ():
            if isinstance(scorer, BuiltIn):
                for each in answers:
                    each.scores |= figures_of(name, scorer, each)
                continue
            found = outcomes(scorer, scorer_columns(answers, column_names), [each.source for each in answers])
            for each, outcome in zip(answers, found, strict=True):
                if isinstance(outcome, str):
                    each.scores[name], each.errors[name] = None, outcome
                elif each.cut and outcome is not None:
                    each.scores[name] = max(outcome, 1.0) if name in self._lower else min(outcome, 0.0)
                else:
                    each.scores[name] = outcome


def figures_of(name: str, scorer: BuiltIn, each: Answered) -> dict[str, float | None]:
    references = each.votes if name == "vqa_accuracy" and len(each.votes) > ENOUGH_VOTES else each.references
    mark = scorer.mark(each.prompt, "" if each.cut else each.completion, references)
    wrong = float(name == "cer")
    figures = {name: wrong if each.cut and mark.score is not None else mark.score}
    if mark.parsed is not None:
        figures[name + PARSED] = float(mark.parsed)
    return figures | {f"{name}.{path}": float(is_right) for path, is_right in mark.fields.items()}


def scorer_columns(answers: Sequence[Answered], names: Sequence[str]) -> dict[str, list[Any]]:
    names = list(dict.fromkeys([*names, *(name for each in answers for name in each.columns)]))
    columns = {name: [each.columns.get(name) for each in answers] for name in names}
    columns["references"] = [[split_reasoning(text)[1].strip() for text in each.references] for each in answers]
    columns["completions"] = [split_reasoning(each.completion)[1].strip() for each in answers]
    return columns | {"prompts": [each.prompt for each in answers]}


def outcomes(
    scorer: Scorer, columns: dict[str, list[Any]], sources: Sequence[str], together: bool = False
) -> Sequence[float | str | None]:
    """Return each one's score, or what went wrong. After a fault they are tried alone, to find who caused it.

    What they score alone stands, unless they must be scored `together`.
    """
    try:
        return _checked(scorer(**copy.deepcopy(columns)), len(sources))
    except _WrongShape as error:
        return [str(error)] * len(sources)
    except (Exception, SystemExit) as error:
        if len(sources) > 1:
            alone = ({name: [values[place]] for name, values in columns.items()} for place in range(len(sources)))
            found = [outcomes(scorer, own, [source])[0] for own, source in zip(alone, sources, strict=True)]
            if not together or any(isinstance(each, str) for each in found):
                return found
        log.warning("a scorer failed on %s", sources[0], exc_info=True)
        return [f"raised {type(error).__name__}: {one_line(error)}"] * len(sources)


def _checked(returned: Any, count: int) -> list[float | str | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != count:
        raise _WrongShape(f"returned {reprlib.repr(returned)}, and not a list of {count} with a number for each answer")
    return list(map(_as_score, values))


def _as_score(value: Any) -> float | str | None:
    if value is None:
        return None
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value):
        return float(value)
    return f"returned {reprlib.repr(value)}, which is no finite number"
