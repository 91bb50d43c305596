"""The report's page. All that comes from the run's files is escaped here."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from html import escape

from vlmkit.base.document import document
from vlmkit.report.charts import LOAD_COLOURS, heat_map, line_chart, number
from vlmkit.report.content import Answers, ExpertLoad, ReportContent, Sample

_STYLE = """
:root { --ink: #1c6fd1; --rule: #8884; --good: #22863a; --bad: #d92d20 }
@media (prefers-color-scheme: dark) { :root { --ink: #6cb0ff; --good: #56d364; --bad: #ff7b72 } }
body { overflow-wrap: anywhere } h1 { margin: 0; line-height: 1.2 } h2 { margin: 2.25rem 0 .25rem; font-size: 1.2rem }
p { margin: .25rem 0 .75rem } .quiet, dt { opacity: .72; font-size: .85rem } dd { margin: 0 }
.warning { border-left: 3px solid var(--bad); padding-left: .6rem }
.totals { display: flex; flex-wrap: wrap; gap: .75rem 2rem; margin: 1.25rem 0 }
.totals dd { font-size: 1.35rem; font-weight: 600 } .totals small { font-size: .85rem; font-weight: 400 }
.cards { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)) }
.answers { grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)) }
figure, article { margin: 0; padding: .6rem .75rem; border: 1px solid var(--rule); border-radius: 6px }
figcaption { display: flex; justify-content: space-between; gap: 1rem; font-weight: 600 } figure p { margin: 0 }
svg { display: block; max-width: 100% } svg text { font-size: 11px; fill: currentColor; opacity: .72 }
.grid { stroke: var(--rule) } .band { fill: var(--ink); opacity: .25 } .gap { stroke: var(--bad); stroke-width: 2 }
.line, .dot { fill: none; stroke: var(--ink); stroke-width: 1.6; stroke-linejoin: round; stroke-linecap: round }
.dot { stroke-width: 5 } .hover { fill: transparent } .hover:hover { fill: var(--rule) }
.key { white-space: nowrap; margin-right: .6rem; font-size: .85rem }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em; outline: 1px solid var(--rule) }
.sides { display: flex; gap: 1rem; align-items: flex-start } .sides dl { flex: 1; min-width: 0; margin: 0 }
.media { flex: 0 0 min(10rem, 35%); display: grid; gap: .4rem; max-height: 24rem; overflow-y: auto }
.media:empty { display: none } img { display: block; width: 100%; max-height: 14rem; object-fit: contain }
article p { margin: 0 0 .5rem }
article dd { white-space: pre-wrap; max-height: 12rem; overflow-y: auto; margin-bottom: .4rem; unicode-bidi: isolate }
.same { color: var(--good) } .differs { color: var(--bad) }
pre { columns: 21rem; white-space: pre-wrap; font-size: .8rem; margin: .5rem 0 }
"""


def _percent(share: float) -> str:
    return f"{number(100 * share)}%"


@dataclass(frozen=True)
class _Chart:
    metric: str
    title: str
    show: Callable[[float], str] = number
    may_be_logarithmic: bool = False


_CHARTS = (
    _Chart("loss", "Loss", may_be_logarithmic=True),
    _Chart("val_loss", "Validation loss", may_be_logarithmic=True),
    _Chart("val_exact_match", "Validation exact match", _percent),
    _Chart("grad_norm", "Gradient norm", may_be_logarithmic=True),
    _Chart("lr", "Learning rate"),
    _Chart("tokens_per_second", "Throughput, tokens a second"),
    _Chart("tflops", "Model TFLOP/s"),
    _Chart("mfu", "Model FLOP utilization", _percent),
    _Chart("expert_load", "Expert load, busiest over mean"),
    _Chart("aux_loss", "Router loss"),
)


def as_page(content: ReportContent) -> str:
    path, written = content.run.path, datetime.now().astimezone()
    parts = [
        f"<h1>{escape(path.name)}</h1>",
        f'<p class="quiet">{escape(str(path))}, as of {written:%Y-%m-%d %H:%M %Z}</p>',
        *(f'<p class="warning">{escape(warning)}</p>' for warning in content.warnings),
        f'<dl class="totals">{"".join(f"<div><dt>{name}<dd>{text}</div>" for name, text in _totals(content))}</dl>',
        _charts(content),
        _experts(content.expert_load) if content.expert_load else "",
        _answers(content.answers),
        f"<h2>Config</h2><pre>{escape(content.config)}</pre>" if content.config else "",
    ]
    page = document(f"{path.name}: vlmkit report", _STYLE, "\n".join(parts))
    return page.encode(errors="backslashreplace").decode()  # A path or an answer can hold half a character.


def _last_step(content: ReportContent) -> int:
    return content.series["step"][-1][0] if content.series else 0


def _totals(content: ReportContent) -> Iterator[tuple[str, str]]:
    def finite(metric: str) -> list[tuple[float, int]]:
        return [(value, step) for step, value in content.series.get(metric, []) if value is not None]

    of_all = f" <small>of {content.total_steps:,}</small>" if content.total_steps else ""
    yield "Step", f"{_last_step(content):,}{of_all}"
    if losses := content.series.get("loss"):
        yield "Loss", "not finite" if losses[-1][1] is None else f"{losses[-1][1]:.4g}"
    if validations := finite("val_loss"):
        yield "Best validation loss", "{:.4g} <small>at step {:,}</small>".format(*min(validations))
    if matches := finite("val_exact_match"):
        yield "Exact match", "{:.1%} <small>at step {:,}</small>".format(*matches[-1])
    if tokens := finite("tokens"):
        yield "Tokens", number(sum(count for count, _ in tokens))
    if speeds := finite("tokens_per_second"):
        yield "Median tokens/s", number(statistics.median(speed for speed, _ in speeds))
    if 0 < (seconds := sum(time for time, _ in finite("step_seconds"))) < timedelta.max.total_seconds():
        yield "Time in steps", str(timedelta(seconds=round(seconds)))
    if saved := content.run.saved_steps():
        yield "Last checkpoint", f"{saved[-1]:,}"


def _charts(content: ReportContent) -> str:
    figures = []
    for chart in _CHARTS:
        if points := content.series.get(chart.metric):
            gaps = [step for step, value in points if value is None]
            latest = "" if points[-1][1] is None else chart.show(points[-1][1])
            svg = line_chart(points, _last_step(content), chart.show, chart.may_be_logarithmic)
            note = f"Not finite at {len(gaps):,} of {len(points):,} steps, first at {gaps[0]:,}" if gaps else ""
            caption = f"<figcaption><span>{chart.title}</span><span>{latest}</span></figcaption>"
            figures.append(f'<figure id="{chart.metric}">{caption}{svg}<p class="quiet differs">{note}</p></figure>')
    if not figures:
        return "<p>No step has ended yet.</p>"
    key = "By step. Where a point stands for several steps, the line is their mean and the band their range."
    return f'<h2>Training</h2><p class="quiet">{key}</p><div class="cards">{"".join(figures)}</div>'


def _experts(load: ExpertLoad) -> str:
    counts = [count for layer in load.layers.values() for count in layer]
    names = {0: "none", math.inf: "more"}
    key = "".join(
        f'<span class="key"><i style="background:{colour}"></i>{names.get(limit, f"to {limit}")}</span> '
        for limit, colour in LOAD_COLOURS.items()
    )
    return (
        f'<h2>Expert load</h2><p class="quiet">At step {load.step:,}, {counts.count(0):,} of {len(counts):,} experts '
        f"had no token. Each expert's tokens over its layer's mean:</p><p>{key}</p>{heat_map(load)}"
    )


def _answers(answers: Answers | None) -> str:
    if not answers:
        return '<h2>Sample answers</h2><p class="quiet">None yet. Each validation saves eval.samples of them.</p>'
    return (
        f'<h2>Sample answers</h2><p class="quiet">From the validation at step {answers.step:,}.</p>'
        f'<div class="cards answers">{"".join(map(_sample, answers.samples))}</div>'
    )


def _sample(sample: Sample) -> str:
    images = "".join(f'<img alt="Image {place}" src="{escape(url)}">' for place, url in enumerate(sample.images, 1))
    verdict = "same" if sample.answer.strip() == sample.expected.strip() else "differs"
    return (
        f'<article><p class="quiet">{escape(sample.source)}</p><div class="sides"><div class="media">{images}</div>'
        f"<dl><dt>Prompt<dd>{escape(sample.prompt)}<dt>Expected<dd>{escape(sample.expected)}"
        f'<dt>Answer <b class="{verdict}">({verdict})</b><dd>{escape(sample.answer)}</dl></div></article>'
    )
