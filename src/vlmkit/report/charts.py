"""Line charts and the experts' heat map, as inline SVG."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlmkit.report.content import ExpertLoad, Point

_WIDTH, _HEIGHT = 360, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 344, 8, 168
_MOST_POINTS = 150  # About one for every two pixels.
_MOST_DOTS = 30
_LOGARITHMIC_RATIO = 100
# An expert's tokens over its layer's mean, up to which each colour is used.
LOAD_COLOURS = {
    0: "#1b1b3a",
    0.25: "#2166ac",
    0.5: "#67a9cf",
    0.8: "#c3dcec",
    1.25: "#ececec",
    2: "#fbd0b5",
    4: "#ef8a62",
    math.inf: "#b2182b",
}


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


def _stretches(points: Sequence[Point]) -> list[_Stretch]:
    finite = [(step, value) for step, value in points if value is not None]
    groups = itertools.batched(finite, max(1, math.ceil(len(finite) / _MOST_POINTS)))
    return [_Stretch(group[0][0], group[-1][0], [value for _, value in group]) for group in groups]


def line_chart(points: Sequence[Point], last_step: int, show: Callable[[float], str], may_be_logarithmic: bool) -> str:
    """A long run is drawn as the mean of each stretch, within a band from its least to its greatest, so spikes stay."""
    stretches, last_step = _stretches(points), max(1, last_step)
    values = [end(each.values) for each in stretches for end in (min, max)] or [0.0]
    axis = _Axis.covering(min(values), max(values), may_be_logarithmic)

    def x(step: float) -> float:
        return _LEFT + step / last_step * (_RIGHT - _LEFT)

    def trace(of: Callable[[list[float]], float]) -> list[str]:
        return [f"{x(each.middle):.1f},{axis.y(of(each.values)):.1f}" for each in stretches]

    shapes = []
    for tick in axis.ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {axis.y(tick):.1f}H{_RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{axis.y(tick) + 4:.1f}" text-anchor="end">{show(tick)}</text>')
    for step in range(0, last_step + 1, max(1, round(_round_gap(last_step / 5)))):
        shapes.append(f'<text x="{x(step):.1f}" y="{_HEIGHT - 5}" text-anchor="middle">{number(step)}</text>')
    shapes.append(f'<polygon class="band" points="{" ".join(trace(max) + trace(min)[::-1])}"/>')
    shapes.append(f'<polyline class="line" points="{" ".join(trace(statistics.fmean))}"/>')
    if len(stretches) <= _MOST_DOTS:
        shapes += [f'<path class="dot" d="M{place}h0"/>' for place in trace(statistics.fmean)]
    gaps = sorted({round(x(step)) for step, value in points if value is None})
    shapes += [f'<path class="gap" d="M{place} {_BOTTOM}v-10"/>' for place in gaps]
    edges = [_LEFT, *(x((one.middle + other.middle) / 2) for one, other in itertools.pairwise(stretches)), _RIGHT]
    for each, (left, right) in zip(stretches, itertools.pairwise(edges), strict=False):
        box = f'x="{left:.1f}" y="{_TOP}" width="{right - left:.1f}" height="{_BOTTOM - _TOP}"'
        shapes.append(f'<rect class="hover" {box}><title>{each.describe(show)}</title></rect>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(shapes)}</svg>'


def heat_map(load: ExpertLoad) -> str:
    """A row for each layer, and a cell for each expert."""
    experts, left = max(map(len, load.layers.values())), 60
    wide, high = min(36.0, 1040 / experts), 22 if len(load.layers) <= 16 else 12
    shapes = [
        f'<text x="{left + (expert + 0.5) * wide:.1f}" y="12" text-anchor="middle">{expert}</text>'
        for expert in range(0, experts, 2 ** max(0, math.ceil(math.log2(30 / wide))))
    ]
    for row, (layer, counts) in enumerate(load.layers.items()):
        top, mean = 18 + row * high, statistics.fmean(counts) or 1
        shapes.append(f'<text x="{left - 6}" y="{top + high / 2 + 3}" text-anchor="end">layer {int(layer)}</text>')
        for expert, count in enumerate(counts):
            colour = next(colour for limit, colour in LOAD_COLOURS.items() if count / mean <= limit)
            box = f'x="{left + expert * wide:.1f}" y="{top}" width="{0.94 * wide:.1f}" height="{high - 1}"'
            shapes.append(f'<rect {box} fill="{colour}"><title>expert {expert}: {count:,.0f} tokens</title></rect>')
    width, height = math.ceil(left + experts * wide), 18 + len(load.layers) * high
    return f'<svg class="experts" viewBox="0 0 {width} {height}" width="{width}" role="img">{"".join(shapes)}</svg>'
