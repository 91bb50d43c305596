"""How far a mean can be trusted, and whether two means of the same samples differ by more than noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    mean: float
    count: int
    low: float | None  # The ends of the 95% interval. One value has none, unless it is a yes or a no.
    high: float | None


@dataclass(frozen=True)
class Change:
    before: Estimate
    after: Estimate
    better: int  # Samples.
    worse: int
    p: float  # The chance of so large a difference, if there were none but noise.
    gain: float  # Above 0 is better.

    @property
    def verdict(self) -> str:
        """ "better", "worse", or "" within noise."""
        return "" if self.p >= 1 - _LEVEL else "better" if self.gain > 0 else "worse"


def estimate(values: Sequence[float], weights: Sequence[float]) -> Estimate:
    """Wilson's interval for a share of right answers, and Student's for any other mean."""
    from scipy import special  # Slow to import.

    scores, shares, count = np.array(values, float), np.array(weights) / np.mean(weights), len(values)
    mean, tail = math.fsum(scores * shares) / count, (1 + _LEVEL) / 2
    if set(values) <= {0, 1}:
        pull = special.ndtri(tail) ** 2 / count
        middle, half = (mean + pull / 2) / (1 + pull), math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    elif count < 2 or not math.isfinite(mean):
        return Estimate(mean, count, None, None)
    else:
        middle, half = mean, special.stdtrit(count - 1, tail) * _standard_error(shares * (scores - mean))
    least, most = 0 if scores.min() >= 0 else -math.inf, 1 if scores.max() <= 1 else math.inf
    return Estimate(
        mean, count, float(min(mean, max(least, middle - half))), float(max(mean, min(most, middle + half)))
    )


def change(before: Sequence[float], after: Sequence[float], weights: Sequence[float], is_lower_better: bool) -> Change:
    """The exact sign test where every change is as large, which for right and wrong is McNemar's. Else a t-test."""
    from scipy import special

    gains = np.subtract(after, before) * np.array(weights) / np.mean(weights) * (-1 if is_lower_better else 1)
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    if len(set(np.abs(gains[gains != 0]).round(12))) <= 1:
        p = min(1, 2 * special.bdtr(min(better, worse), better + worse, 0.5)) if better + worse else 1
    else:
        p = 2 * special.stdtr(len(gains) - 1, -abs(gains.mean()) / _standard_error(gains))
    return Change(estimate(before, weights), estimate(after, weights), better, worse, float(p), float(gains.mean()))


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))
