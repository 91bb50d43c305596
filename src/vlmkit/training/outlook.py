"""The last lines of a run's summary: what vlmkit chose, how long the run should take, and what would waste it."""

import itertools
from operator import attrgetter

from vlmkit.base.text import shown
from vlmkit.data.order.packing import Cursor
from vlmkit.data.splits import is_demo
from vlmkit.engine.inputs import training_plan
from vlmkit.engine.throughput import expected_seconds
from vlmkit.job.job import Job
from vlmkit.planning.sample_costs import sample_costs
from vlmkit.planning.search import as_words
from vlmkit.training.data_module import ChatDataModule

_FEW_STEPS = 20
_MANY_IMAGE_TOKENS = 1024  # In a sample.
_STEPS_TO_JUDGE_BY = 20
_TELLING_CHOICES = ("freeze.", "optim.", "train.", "data.seq_length")


def outlook(job: Job, data: ChatDataModule, step: int) -> list[tuple[str, str]]:
    """`step` is the one that the run resumes from."""
    config, steps, batch = job.config, data.total_steps, job.config.train.global_batch
    plural = "s" if batch > 1 else ""
    rows = f"row{plural} of up to {config.data.seq_length:,} tokens" if config.data.pack else f"sample{plural}"
    lines = [("Run", f"{steps:,} steps of {batch} {rows}, in {shown(job.run.path)}")]
    if config.scale == "tiny":
        return lines
    if config.chosen:
        lines = [*_chosen(job), *lines, ("Time", _time(job, data, steps - step)), *_large_images(data)]
    if steps < _FEW_STEPS and not is_demo(config.data, "train"):
        lines.append(("Warning", _too_few(job, steps)))
    return lines


def _chosen(job: Job) -> list[tuple[str, str]]:
    values = {key: attrgetter(key)(job.config) for key in job.config.chosen if key.startswith(_TELLING_CHOICES)}
    words = as_words(dict(sorted((key, value) for key, value in values.items() if value)))
    return [("Chosen", " ".join(words))] if words else []


def _time(job: Job, data: ChatDataModule, steps_left: int) -> str:
    corpus = data.train_index
    assert corpus
    costs, plan = sample_costs(job, corpus.lengths, corpus.image_tokens()), training_plan(job.config, corpus, None)
    first_steps = itertools.islice(plan.steps(Cursor(), job.config.train.global_batch), _STEPS_TO_JUDGE_BY)
    step_flops = sum(costs[row].sum() for rows, _ in first_steps for row in rows) / _STEPS_TO_JUDGE_BY
    minutes = expected_seconds(job, step_flops * steps_left) / 60
    if minutes < 1.5:
        return "a minute or so of training"
    length = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
    return f"about {length} of training, from its FLOPs"


def _large_images(data: ChatDataModule) -> list[tuple[str, str]]:
    assert data.train_index
    limits, tokens = data.job.config.data, data.train_index.image_tokens()[:, 0].mean()
    if tokens < _MANY_IMAGE_TOKENS or limits.max_image_tokens or limits.max_pixels:
        return []
    return [("", f"images take {tokens:,.0f} tokens a sample; data.max_image_tokens lowers that, and the time with it")]


def _too_few(job: Job, steps: int) -> str:
    config = job.config
    if config.train.steps:
        advice = "raise train.steps, or rehearse with scale=tiny"
    elif "train.global_batch" in config.chosen:
        advice = "add samples, or raise train.epochs"
    else:
        advice = "set train.global_batch=auto, or raise train.epochs"
    return f"a model learns little in {steps} step{'s' if steps > 1 else ''}; {advice}"
