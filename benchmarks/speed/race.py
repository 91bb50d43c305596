"""Trainers take turns on the same samples, and the first one's lead over each other is a median of paired ratios."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from benchmarks.speed.contenders import Contender, Run
from benchmarks.speed.trial import Trial

WARM_UP_STEPS = 2  # The second finds that Adam's state has taken the first's memory, and faults in more.
CONFIDENCE, MARGIN = 0.9, 0.05
FEWEST_PAIRS = 5  # That give an interval at this confidence.


class Lead(NamedTuple):
    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Lead":
        """The sign test's interval for a median, which assumes no distribution. It is unbounded for too few."""
        count, ranked, outside = len(ratios), [0.0, *sorted(ratios), math.inf], 0
        while 2 * sum(math.comb(count, below) for below in range(outside + 1)) / 2**count <= 1 - CONFIDENCE:
            outside += 1
        return cls(median(ratios), ranked[outside], ranked[-1 - outside])

    @property
    def is_settled(self) -> bool:
        return self.low >= (1 - MARGIN) * self.ratio and self.high <= (1 + MARGIN) * self.ratio


@dataclass(frozen=True)
class Rules:
    most_pairs: int
    loss_tolerance: float  # Relative, on the first step.
    by_cpu_time: bool = False
    deadline: float = math.inf  # On the monotonic clock. The fewest pairs are taken all the same.


@dataclass
class Race:
    rules: Rules
    runs: list[Run] = field(default_factory=list)
    matmul_rates: list[float] = field(default_factory=list)  # Before each pair.

    def totals(self, run: Run, figure: str) -> list[float]:
        """Of each pair, which has a step for each epoch."""
        figures, epochs = [getattr(step, figure) for step in run.steps[WARM_UP_STEPS:]], run.trial.epochs
        return [sum(figures[start : start + epochs]) for start in range(0, len(figures), epochs)]

    def seconds(self, run: Run) -> list[float]:
        return self.totals(run, "cpu_seconds" if self.rules.by_cpu_time else "seconds")

    def lead_over(self, run: Run) -> Lead:
        pairs = zip(self.seconds(run), self.seconds(self.runs[0]), strict=True)
        return Lead.of([theirs / ours for theirs, ours in pairs])

    def run(self, entries: list[tuple[Contender, Trial]], matmul_rate: Callable[[], float] | None = None) -> "Race":
        """A GPU has room for one trainer and keeps its speed, so there each takes all its steps before the next."""
        on_gpu = entries[0][1].on_gpu
        for heat in [[entry] for entry in entries] if on_gpu else [entries]:
            with contextlib.ExitStack() as running:
                runs = [running.enter_context(contender.started(trial)) for contender, trial in heat]
                self.runs += runs
                for run in runs:
                    run.wait_until_ready()
                order = [*runs[1:2], runs[0], *runs[2:]]  # The first is next in time to each of two peers.
                self._take_steps(order, WARM_UP_STEPS)
                for pairs in range(1, self.rules.most_pairs + 1):
                    if matmul_rate and runs[0] is self.runs[0]:
                        self.matmul_rates.append(matmul_rate())
                    self._take_steps(order, runs[0].trial.epochs)
                    if not on_gpu and self._has_enough(pairs):
                        break
        return self

    def _take_steps(self, order: list[Run], count: int) -> None:
        for _ in range(count):
            for run in order:
                run.take_turn()
            order.reverse()  # So that a drift in the machine's speed favours none.
            for run in self.runs[1:]:
                run.void = run.void or self._why_void(run)

    def _why_void(self, run: Run) -> str | None:
        if self.runs[0].void:
            return f"{self.runs[0].name} has no result to compare with"
        ours, theirs = self.runs[0].steps[0], run.steps[0]
        if theirs.trainable != ours.trainable:
            return f"trains {theirs.trainable:,} parameters, not {ours.trainable:,}"
        if math.isfinite(self.rules.loss_tolerance) and not math.isclose(
            theirs.loss, ours.loss, rel_tol=self.rules.loss_tolerance
        ):
            return f"its first loss is {theirs.loss:.5f}, not {ours.loss:.5f}"
        return None

    def _has_enough(self, pairs: int) -> bool:
        """The lead that counts is that over the fastest peer."""
        leads = [self.lead_over(run) for run in self.runs[1:] if not run.void]
        is_late = pairs >= FEWEST_PAIRS and time.monotonic() > self.rules.deadline
        return not leads or min(leads).is_settled or is_late
