"""The page of one run, and the page that compares several."""

import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.base.text import render
from vlmkit.report.charts import line_charts, number
from vlmkit.report.comparison import Comparison
from vlmkit.report.content import ReportContent, read_content
from vlmkit.report.verdict import verdicts
from vlmkit.runs.run import Run
from vlmkit.scoring import wording


def report_page(runs: Sequence[ReportContent]) -> str:
    shared: dict[str, Any] = {"now": datetime.now().astimezone(), "charts": line_charts(runs), "wording": wording}
    if runs[1:]:
        return render("report/comparison.html.jinja", comparison=Comparison(runs), **shared)
    (content,) = runs
    shared["idle"] = wording.learns_nothing([share or 0 for _, share in content.series.get("equal_share", [])])
    return render(
        "report/page.html.jinja", content=content, totals=_totals(content), verdicts=verdicts(content), **shared
    )


def _totals(content: ReportContent) -> Iterator[tuple[str, str, str]]:
    """Yield each one's name, its value and a note."""

    def finite(metric: str) -> list[tuple[float, int]]:
        return [(value, step) for step, value in content.series.get(metric, []) if value is not None]

    yield "Step", f"{content.last_step:,}", f"of {content.total_steps:,}" if content.total_steps else ""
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


def write_report(runs: Sequence[Run], out: Path) -> list[str]:
    """Return a warning for each part of a run that could not be read."""
    for run in runs:
        if not any(path.exists() for path in (run.manifest, run.metrics, run.logs / "launches")):
            raise InputError(f"{run.path} is not a run folder; give the run.dir of a `vlmkit train`")
    if out.is_dir() or (out.exists() and out.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{out} exists and is not a page to replace; give --out a name such as report.html")
    contents = list(map(read_content, runs))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, report_page(contents))
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}); choose another place with --out") from None
    return [warning for content in contents for warning in content.warnings]
