"""The report's page: which totals and charts it has. page.html.jinja lays them out."""

import statistics
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from vlmkit.base.document import render
from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.report.charts import LineChart, Metric, number
from vlmkit.report.content import ReportContent, read_content
from vlmkit.runs.run import Run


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


def as_page(content: ReportContent) -> str:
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
        write_whole(out, as_page(content))
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}); choose another place with --out") from None
    return content.warnings
