"""The benchmark's results: a short table in Markdown, and every step as JSON."""

import math
from dataclasses import asdict
from statistics import median
from typing import Any

from benchmarks.speed.contenders import Run
from benchmarks.speed.race import Race
from benchmarks.speed.settings import KEYS


def header(peers: list[str]) -> str:
    names = [
        "Model",
        "Tuning",
        "Tokens/s",
        "Of matmul rate",
        *(f"Lead over {peer}" for peer in peers),
        "Peak memory",
        "Pairs",
    ]
    return f"{_line(names)}\n|---|---|{'--:|' * (len(names) - 2)}"


def short_row(model: str, race: Race, peers: list[str]) -> str:
    ours, runs = race.runs[0], {run.name: run for run in race.runs}
    cells = [model, ours.trial.mode + f", {ours.trial.epochs} epochs" * (ours.trial.epochs > 1)]
    if ours.void:
        return _line([*cells, f"void: {ours.void}"])
    tokens, share = _rates(race, ours)
    cells += [f"{tokens:,.0f}", f"{share:.0%}" if share else ""]
    cells += [_lead(race, runs[peer]) if peer in runs else "" for peer in peers]
    least = min((run.steps[-1].peak_bytes for run in race.runs[1:] if not run.void), default=None)
    cells.append(f"{ours.steps[-1].peak_bytes / least:.2f}" if least else "")
    return _line([*cells, str(len(race.seconds(ours)))])


def full_rows(model: str, race: Race) -> list[dict[str, Any]]:
    """One for each trainer. Its steps begin with those that warm up."""
    rows = []
    for run in race.runs:
        row = {"model": model, "mode": run.trial.mode, "trainer": run.name, "void": run.void}
        row |= {key: getattr(run.trial, key) for key in KEYS}
        if not run.void:
            row["tokens_per_second"], row["of_matmul_rate"] = _rates(race, run)
            row["lead"] = {key: value for key, value in race.lead_over(run)._asdict().items() if 0 < value < math.inf}
        rows.append(row | {"matmul_rates": race.matmul_rates, "steps": list(map(asdict, run.steps))})
    return rows


def _rates(race: Race, run: Run) -> tuple[float, float | None]:
    """vlmkit's count of real tokens and useful FLOPs serves for all. With a cache, FLOPs are not the same for all."""
    tokens, flops = (race.totals(race.runs[0], figure) for figure in ("tokens", "flops"))
    pairs = list(zip(race.seconds(run), tokens, flops, race.matmul_rates, strict=True))
    share = median(work / seconds / rate for seconds, _, work, rate in pairs)
    return median(count / seconds for seconds, count, _, _ in pairs), share if run.trial.epochs == 1 else None


def _lead(race: Race, run: Run) -> str:
    if run.void:
        return f"void: {run.void}"
    ratio, low, high = race.lead_over(run)
    return f"{ratio:.2f}" + f" ({low:.2f}-{high:.2f})" * math.isfinite(high)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
