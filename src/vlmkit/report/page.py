"""The report's page: its totals, and where each chart's points, ticks and bands go. The templates draw them."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.base.text import render
from vlmkit.report.content import Point, ReportContent, read_content
from vlmkit.runs.run import Run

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


class LineChart:
    """A long run is drawn as the mean of each stretch, within a band from its least to its greatest, so spikes stay."""

    left, right = _LEFT, _RIGHT

    def __init__(self, metric: Metric, points: Sequence[Point], last_step: int) -> None:
        self.metric, self._last_step = metric, max(1, last_step)
        finite = [(step, value) for step, value in points if value is not None]
        groups = itertools.batched(finite, max(1, math.ceil(len(finite) / _MOST_POINTS)))
        self._stretches = [_Stretch(group[0][0], group[-1][0], [value for _, value in group]) for group in groups]
        values = [value for _, value in finite] or [0.0]
        self.axis = _Axis.covering(min(values), max(values), metric.may_be_logarithmic)
        self.line, self.band = self._trace(statistics.fmean), self._trace(max) + self._trace(min)[::-1]
        self.dots = self.line if len(self.line) <= _MOST_DOTS else []
        self.latest = "" if points[-1][1] is None else metric.show(points[-1][1])
        gaps = [step for step, value in points if value is None]
        self.gaps = sorted({round(self._x(step)) for step in gaps})
        self.note = f"Not finite at {len(gaps):,} of {len(points):,} steps, first at {gaps[0]:,}" if gaps else ""

    def step_ticks(self) -> list[tuple[float, str]]:
        steps = range(0, self._last_step + 1, max(1, round(_round_gap(self._last_step / 5))))
        return [(self._x(step), number(step)) for step in steps]

    def hovers(self) -> Iterator[tuple[float, float, str]]:
        """Yield each stretch's left edge, width and values."""
        between = (self._x((one.middle + other.middle) / 2) for one, other in itertools.pairwise(self._stretches))
        for each, (left, right) in zip(self._stretches, itertools.pairwise([_LEFT, *between, _RIGHT]), strict=False):
            yield left, round(right - left, 1), each.describe(self.metric.show)

    def _x(self, step: float) -> float:
        return round(_LEFT + step / self._last_step * (_RIGHT - _LEFT), 1)

    def _trace(self, of: Callable[[list[float]], float]) -> list[str]:
        return [f"{self._x(each.middle)},{self.axis.y(of(each.values)):.1f}" for each in self._stretches]


def _percent(share: float) -> str:
    return f"{number(100 * share)}%"


_METRICS = (
    Metric("loss", "Loss", may_be_logarithmic=True),
    Metric("val_loss", "Validation loss", may_be_logarithmic=True),
    Metric("val_exact_match", "Validation exact match", _percent),
    Metric("grad_norm", "Gradient norm", may_be_logarithmic=True),
    Metric("lr", "Learning rate"),
    Metric("tokens_per_second", "Throughput, tokens a second"),
    Metric("tflops", "Model TFLOP/s"),
    Metric("mfu", "Model FLOP utilization", _percent),
    Metric("expert_load", "Expert load, busiest over mean"),
    Metric("aux_loss", "Router loss"),
)


def report_page(content: ReportContent) -> str:
    series, now = content.series, datetime.now().astimezone()
    last_step = series["step"][-1][0] if series else 0
    charts = [LineChart(metric, series[metric.name], last_step) for metric in _METRICS if metric.name in series]
    return render("report/page.html.jinja", content=content, now=now, totals=_totals(content, last_step), charts=charts)


def _totals(content: ReportContent, last_step: int) -> Iterator[tuple[str, str, str]]:
    """Yield each one's name, its value and a note."""

    def finite(metric: str) -> list[tuple[float, int]]:
        return [(value, step) for step, value in content.series.get(metric, []) if value is not None]

    yield "Step", f"{last_step:,}", f"of {content.total_steps:,}" if content.total_steps else ""
    if losses := content.series.get("loss"):
        yield "Loss", "not finite" if losses[-1][1] is None else f"{losses[-1][1]:.4g}", ""
    if best := min(finite("val_loss"), default=None):
        yield "Best validation loss", f"{best[0]:.4g}", f"at step {best[1]:,}"
    if matches := finite("val_exact_match"):
        yield "Exact match", f"{matches[-1][0]:.1%}", f"at step {matches[-1][1]:,}"
    if tokens := finite("tokens"):
        yield "Tokens", number(sum(count for count, _ in tokens)), ""
    if speeds := finite("tokens_per_second"):
        yield "Median tokens/s", number(statistics.median(speed for speed, _ in speeds)), ""
    if 0 < (seconds := sum(time for time, _ in finite("step_seconds"))) < timedelta.max.total_seconds():
        yield "Time in steps", str(timedelta(seconds=round(seconds))), ""
    if saved := content.run.saved_steps():
        yield "Last checkpoint", f"{saved[-1]:,}", ""


def write_report(run: Run, out: Path) -> list[str]:
    """Return a warning for each part of the run that could not be read."""
    if not any(path.exists() for path in (run.manifest, run.metrics, run.logs / "launches")):
        raise InputError(f"{run.path} is not a run folder; give the run.dir of a `vlmkit train`")
    if out.is_dir() or (out.exists() and out.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{out} exists and is not a page to replace; give --out a name such as report.html")
    content = read_content(run)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, report_page(content))
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}); choose another place with --out") from None
    return content.warnings
