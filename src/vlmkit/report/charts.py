"""Where each chart's points, ticks and bands go. The templates draw them."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vlmkit.report.content import Point, ReportContent
from vlmkit.scoring.names import is_scorer, is_share

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 344, 8, 168  # In a picture of 360 x 190.
_MOST_POINTS = 150  # About one for every two pixels.
_MOST_DOTS = 30
_LOGARITHMIC_RATIO = 100


def number(value: float) -> str:
    """Three digits, as in 0.000125, 2e-5, 12.5 and 125k."""
    value = float(f"{value:.3g}")
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:g}{unit}"
    return f"{value:g}".replace("e-0", "e-")


@dataclass(frozen=True)
class _Stretch:
    """The steps that are drawn as one point."""

    first: int
    last: int
    values: list[float]

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2

    def describe(self, show: Callable[[float], str]) -> str:
        if self.first == self.last:
            return f"step {self.first:,}: {show(self.values[0])}"
        mean, least, most = (show(of(self.values)) for of in (statistics.fmean, min, max))
        return f"steps {self.first:,} to {self.last:,}: mean {mean}, from {least} to {most}"


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]  # The first and the last are its ends.
    logarithmic: bool = False

    @classmethod
    def covering(cls, low: float, high: float, may_be_logarithmic: bool) -> "_Axis":
        if may_be_logarithmic and 0 < _LOGARITHMIC_RATIO * low < high:
            first, last = math.floor(math.log10(max(low, 1e-100))), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / 5)
            return cls([10.0**power for power in range(first, last + stride, stride)], logarithmic=True)
        if high - low <= max(1e-100, 0.06 * abs(high)):  # Or the ticks would all read the same.
            low, high = (low - 0.05 * abs(low), high + 0.05 * abs(high)) if abs(high) > 1e-90 else (0, 1)
        gap = _round_gap((high - low) / 6)
        return cls([gap * tick for tick in range(math.floor(low / gap), math.ceil(high / gap) + 1)])

    def y(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            low, high, value = math.log(low), math.log(high), math.log(max(value, low))
        return _BOTTOM - (value - low) / (high - low) * (_BOTTOM - _TOP)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * digit for digit in (1, 2, 5, 10, 20) if power * digit >= least)


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    show: Callable[[float], str] = number
    may_be_logarithmic: bool = False


@dataclass(frozen=True)
class _Trace:
    run: int  # Its place among the runs, which gives its colour.
    line: list[str]
    band: list[str]

    @property
    def dots(self) -> list[str]:
        return self.line if len(self.line) <= _MOST_DOTS else []


class LineChart:
    """A long run is drawn as the mean of each stretch, within a band from its least to its greatest, so spikes stay."""

    left, right = _LEFT, _RIGHT

    def __init__(self, metric: Metric, runs: Sequence[Sequence[Point]], last_step: int) -> None:
        self.metric, self._last_step = metric, max(1, last_step)
        self._stretches, points = list(map(_stretches, runs)), [point for each in runs for point in each]
        values = [value for _, value in points if value is not None] or [0.0]
        self.axis = _Axis.covering(min(values), max(values), metric.may_be_logarithmic)
        self.traces = [
            _Trace(run, self._trace(each, statistics.fmean), self._trace(each, max) + self._trace(each, min)[::-1])
            for run, each in enumerate(self._stretches)
        ]
        ends = ((run, each[-1][1]) for run, each in enumerate(runs) if each)
        self.latest = [(run, metric.show(value)) for run, value in ends if value is not None]
        gaps = [step for step, value in points if value is None]
        self.gaps = sorted({round(self._x(step)) for step in gaps})
        self.note = f"Not finite at {len(gaps):,} of {len(points):,} steps, first at {min(gaps):,}" if gaps else ""

    def step_ticks(self) -> list[tuple[float, str]]:
        steps = range(0, self._last_step + 1, max(1, round(_round_gap(self._last_step / 5))))
        return [(self._x(step), number(step)) for step in steps]

    def hovers(self) -> Iterator[tuple[float, float, str]]:
        """Yield each stretch's left edge, width and values, where there is one run."""
        stretches = [] if self._stretches[1:] else self._stretches[0]
        between = (self._x((one.middle + other.middle) / 2) for one, other in itertools.pairwise(stretches))
        for each, (left, right) in zip(stretches, itertools.pairwise([_LEFT, *between, _RIGHT]), strict=False):
            yield left, round(right - left, 1), each.describe(self.metric.show)

    def _x(self, step: float) -> float:
        return round(_LEFT + step / self._last_step * (_RIGHT - _LEFT), 1)

    def _trace(self, stretches: list[_Stretch], of: Callable[[list[float]], float]) -> list[str]:
        return [f"{self._x(each.middle)},{self.axis.y(of(each.values)):.1f}" for each in stretches]


def _stretches(points: Sequence[Point]) -> list[_Stretch]:
    finite = [(step, value) for step, value in points if value is not None]
    groups = itertools.batched(finite, max(1, math.ceil(len(finite) / _MOST_POINTS)))
    return [_Stretch(group[0][0], group[-1][0], [value for _, value in group]) for group in groups]


def _percent(share: float) -> str:
    return f"{number(100 * share)}%"


_METRICS = (
    Metric("loss", "Loss", may_be_logarithmic=True),
    Metric("val_loss", "Validation loss", may_be_logarithmic=True),
    Metric("reward", "Reward"),
    Metric("reward_std", "Spread of rewards in a group"),
    Metric("equal_share", "Groups with equal rewards", _percent),
    Metric("completion_length", "Tokens in an answer"),
    Metric("cut_share", "Answers that were cut", _percent),
    Metric("ranked_rightly", "Pairs ranked rightly", _percent),
    Metric("reward_accuracy", "Pairs that gained on the reference", _percent),
    Metric("reward_margin", "Reward margin"),
    Metric("grad_norm", "Gradient norm", may_be_logarithmic=True),
    Metric("lr", "Learning rate"),
    Metric("tokens_per_second", "Throughput, tokens a second"),
    Metric("tflops", "Model TFLOP/s"),
    Metric("mfu", "Model FLOP utilization", _percent),
    Metric("expert_load", "Expert load, busiest over mean"),
    Metric("aux_loss", "Router loss"),
)


def line_charts(runs: Sequence[ReportContent]) -> list[LineChart]:
    logged = dict.fromkeys(name for run in runs for name in run.series)
    names = (name.removeprefix("val_") for name in logged if name.startswith("val_"))
    scores = [
        Metric(f"val_{name}", f"Validation {name}", _percent if is_share(name) else number)
        for name in names
        if is_scorer(name)
    ]
    rewards = [Metric(name, f"Reward {name.partition('.')[2]}") for name in logged if name.startswith("reward.")]
    metrics = [metric for metric in (*_METRICS[:3], *rewards, *scores, *_METRICS[3:]) if metric.name in logged]
    last_step = max(run.last_step for run in runs)
    return [LineChart(metric, [run.series.get(metric.name, []) for run in runs], last_step) for metric in metrics]
