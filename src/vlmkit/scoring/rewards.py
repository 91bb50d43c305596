"""Scorers as rewards: what each answer of a group has earned, and by how much that beats the group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmkit.scoring.panel import Answered, figures_of, outcomes, scorer_columns
from vlmkit.scoring.scorers import BuiltIn, load_scorer

_LEAST_SPREAD = 1e-4
_AS_MESSAGES = "string indices must be integers"  # What `completion[0]["content"]` raises.


class RewardFault(Exception):
    pass


@dataclass(frozen=True)
class GroupRewards:
    """NaN is for an answer to which a reward, or every reward, does not apply."""

    by_name: Mapping[str, np.ndarray]
    totals: np.ndarray

    @property
    def are_equal(self) -> bool:
        return len(set(_applying(self.totals))) < 2

    def advantages(self) -> np.ndarray:
        if self.are_equal:
            return np.zeros(len(self.totals))
        known = _applying(self.totals)
        return np.nan_to_num((self.totals - known.mean()) / (known.std(ddof=1) + _LEAST_SPREAD))

    def figures(self) -> dict[str, float]:
        named = {"reward": self.totals} | {f"reward.{name}": values for name, values in self.by_name.items()}
        means = {name: float(known.mean()) for name, values in named.items() if len(known := _applying(values))}
        spread = 0.0 if self.are_equal else float(_applying(self.totals).std(ddof=1))
        return means | {"reward_std": spread, "equal_share": float(self.are_equal)}


def _applying(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


class Rewards:
    def __init__(self, targets: Sequence[str], weights: Sequence[float] | None) -> None:
        self._scorers = {target: load_scorer("objective.rewards", target) for target in targets}
        self._weights = np.array(weights or [1.0] * len(targets), float)

    def of(
        self, groups: Sequence[Sequence[Answered]], tokens: Sequence[Sequence[list[int]]], column_names: Sequence[str]
    ) -> list[GroupRewards]:
        """All groups are of one size. Each reward is called once, for all their answers."""
        if not (answers := [each for group in groups for each in group]):
            return []
        columns = scorer_columns(answers, column_names) | {"completions": [each.completion for each in answers]}
        columns["completion_ids"] = [each for group in tokens for each in group]
        values = np.array([self._values(target, answers, columns) for target in self._scorers], float)
        totals = np.where(np.isnan(values).all(axis=0), np.nan, self._weights @ np.nan_to_num(values))
        names = [target.rpartition(".")[2] for target in self._scorers]
        pieces = zip(np.split(values, len(groups), axis=1), np.split(totals, len(groups)), strict=True)
        return [GroupRewards(dict(zip(names, own, strict=True)), total) for own, total in pieces]

    def _values(self, target: str, answers: Sequence[Answered], columns: dict[str, list[Any]]) -> Sequence[object]:
        if isinstance(scorer := self._scorers[target], BuiltIn):
            scores = (figures_of(target, scorer, each)[target] for each in answers)
            # A cut answer's cer is 1, and must not beat one that ends.
            return [-min(score, 1.0) if score and target == "cer" else score for score in scores]
        found = outcomes(scorer, columns, [each.source for each in answers], together=True)
        for each, outcome in zip(answers, found, strict=True):
            if isinstance(outcome, str):
                advice = (
                    "each completion is plain text, and no list of messages" if _AS_MESSAGES in outcome else "mend it"
                )
                raise RewardFault(f"the reward {target}, on {each.source}, {outcome}; {advice}")
        return found
