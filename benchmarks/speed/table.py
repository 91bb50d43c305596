"""The benchmark's results, as Markdown."""

from dataclasses import dataclass, field
from statistics import median

from benchmarks.speed.trial import WARM_UP_STEPS, Result, Trial

HEADER = (
    "| Model | Tuning | Trainer (batch, attention) | Tokens/s (range) | Of matmul rate | Peak GiB | First step, s "
    "| Loss differs | vlmkit's lead |\n|---|---|---|---|---|---|---|---|---|"
)


@dataclass
class Entry:
    """One contender's repeats of one trial."""

    name: str
    trial: Trial
    results: list[Result] = field(default_factory=list)

    @property
    def seconds(self) -> list[float]:
        return [timed_seconds(result) for result in self.results]


def timed_seconds(result: Result) -> float:
    return result.step_ends[-1] - result.step_ends[WARM_UP_STEPS - 1]


def loss_difference(result: Result, ours: Result) -> float:
    return abs(result.first_loss / ours.first_loss - 1)


def why_void(result: Result, ours: Result, tolerance: float) -> str | None:
    if result.error or ours.error:
        return result.error or "vlmkit has no result to compare with"
    if result.trainable != ours.trainable:
        return f"trains {result.trainable:,} parameters, not {ours.trainable:,}"
    if not loss_difference(result, ours) <= tolerance:
        return f"its first loss is {result.first_loss:.5f}, not {ours.first_loss:.5f}"
    return None


def rows(model: str, entries: list[Entry], matmul_rate: float, tolerance: float) -> list[str]:
    """The first entry is vlmkit's, whose count of real tokens and useful FLOPs serves for all."""
    ours, lines = entries[0].results[0], []
    tokens, flops = sum(ours.tokens[WARM_UP_STEPS:]), sum(ours.flops[WARM_UP_STEPS:])
    for entry in entries:
        trial, results = entry.trial, entry.results
        is_ours = entry is entries[0]
        cells = [model, trial.mode, f"{entry.name} ({trial.batch}{f', {trial.attention}' * (not is_ours)})"]
        if void := next(filter(None, (why_void(result, ours, tolerance) for result in results)), None):
            cells.append(f"void: {' '.join(void.split())}")
        else:
            seconds = entry.seconds
            cells += [
                f"{tokens / median(seconds):,.0f} ({tokens / max(seconds):,.0f}-{tokens / min(seconds):,.0f})",
                f"{flops / median(seconds) / matmul_rate:.0%}",
                f"{max(result.peak_bytes for result in results) / 2**30:.1f}",
                f"{median(result.step_ends[0] for result in results):.0f}",
                "" if is_ours else f"{loss_difference(results[0], ours):.0e}",
                "" if is_ours else f"{median(seconds) / median(entries[0].seconds):.2f}x",
            ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines
