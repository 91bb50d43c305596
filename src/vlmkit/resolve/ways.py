"""The cheapest changes with which a job fits its device, as words to type."""

import itertools
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from vlmkit.base.errors import InputError
from vlmkit.base.hardware import host_memory
from vlmkit.config.keys import with_keys
from vlmkit.job.job import Job, Task
from vlmkit.job.second_model import keeps_second_model
from vlmkit.job.trainable import what_trains
from vlmkit.planning.devices import Device, device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.host import held_bytes
from vlmkit.planning.search import RECOMPUTE, RECOMPUTES, as_words
from vlmkit.planning.work import assumed_rows

_METHODS = ("none", "lora", "qlora")
_SHORTEST_ROW = 512
_AFTER_RUNNING_OUT = 0.8  # Of the planned tensors, which have turned out to be too many.


class Way(NamedTuple):
    overrides: list[str]
    peak_bytes: int
    keeps_result: bool
    host_bytes: int = 0  # Of a node, if the way is to offload.


def ways_to_fit(job: Job, device: Device, most_tensors: float = math.inf) -> list[Way]:
    """In the job's own layout. Those that keep the result come first, and in each kind the cheapest."""
    ways = list(_keeping(job, device, most_tensors))
    config, methods = job.config, _METHODS[_METHODS.index(job.config.peft.method) :] if job.task == Task.TRAIN else ()
    row = assumed_rows(config, job.architecture).row_tokens
    shorter = [_SHORTEST_ROW << power for power in reversed(range(row.bit_length())) if _SHORTEST_ROW << power < row]
    found: dict[str, Way] = {}
    for method, tokens in (*((each, 0) for each in methods[1:]), *itertools.product(methods, shorter)):
        if method in found or not (changed := _changed(job, method, tokens)):
            continue
        if cheapest := next(_keeping(changed[0], device, most_tensors, or_nothing=True), None):
            found[method] = cheapest._replace(overrides=changed[1] + cheapest.overrides, keeps_result=False)
    return ways + [way for method, way in found.items() if not (ways and method == config.peft.method)]


def _keeping(job: Job, device: Device, most_tensors: float, or_nothing: bool = False) -> Iterator[Way]:
    """Yield each set of changes that fits, unless a part of it does."""
    train, found = job.config.train, list[Mapping[str, Any]]()
    offloads = [{}, {"optim.offload": True}] if job.task == Task.TRAIN and not job.config.optim.offload else [{}]
    batches = [{}, {"train.micro_batch": 1}] if train.micro_batch > 1 else [{}]
    planners = {}
    for offload, recompute, batch in itertools.product(
        offloads, RECOMPUTES[RECOMPUTES.index(train.recompute) :], batches
    ):
        keys = batch | ({RECOMPUTE: recompute} if recompute != train.recompute else {}) | offload
        if not (keys or or_nothing) or any(earlier.keys() <= keys.keys() for earlier in found):
            continue
        if (kind := (*batch, *offload)) not in planners:
            planners[kind] = planner_of(replace(job, config=with_keys(job.config, batch | offload)), device)
        if (estimate := planners[kind].estimate(job.layout, recompute)).fits and estimate.tensors <= most_tensors:
            found.append(keys)
            on_host = held_bytes(planners[kind].job, device) if offload else 0
            yield Way(as_words(keys), round(estimate.peak), True, round(on_host))


def _changed(job: Job, method: str, tokens: int) -> tuple[Job, list[str]] | None:
    """With `tokens`, rows are that short, and a sample's images take half of one at most."""
    config, keys, words = job.config, dict[str, Any](), list[str]()
    if method != config.peft.method:
        keys["peft.method"] = method
        words.append(f"peft={method}" if config.peft.method == "none" else f"peft.method={method}")
        keys |= {key: True for key in ("freeze.vision", "freeze.projector") if key in config.chosen}
    if method == "qlora":  # Its linears are not Transformer Engine's.
        plain = {"model.backend": "torch"} if config.model.backend == "te" else {}
        plain |= {"train.precision": "bf16"} if config.train.precision == "fp8" else {}
        keys, words = keys | plain, words + as_words(plain)
    if tokens:
        shorter: dict[str, Any] = {"data.seq_length": tokens}
        if (config.data.max_image_tokens or tokens) > tokens // 2:
            shorter["data.max_image_tokens"] = tokens // 2
        for key in ("data.max_sample_length", "plan.row_tokens", "plan.sample_tokens"):
            if attrgetter(key)(config):
                shorter[key] = None
        keys, words = keys | shorter, words + as_words(shorter)
    try:
        config = with_keys(config, keys)
        frozen, adapters = what_trains(config, job.architecture)
    except InputError:  # LoRA finds no target in what is left.
        return None
    job = replace(job, config=config, frozen=frozen, adapters=adapters)
    return job if keeps_second_model(job) else replace(job, second=None), words


def way_lines(ways: list[Way]) -> list[str]:
    lines = []
    for keeps, own in itertools.groupby(ways, lambda way: way.keeps_result):
        lines.append("To fit with the same result, add one of:" if keeps else "These fit, and change what is learned:")
        lines += [f"  {shlex.join(way.overrides)}" for way in own]
    if on_host := next((way.host_bytes for way in ways if way.host_bytes), 0):
        lines.append(f"The first with optim.offload needs {on_host / 2**30:,.0f} GiB of host memory.")
    return lines


def ways_after_running_out(job: Job) -> list[str]:
    """The plan had it fit, so aim well below what that said."""
    config, device = job.config, device_of(job.config)
    estimate = planner_of(job, device).estimate(job.layout, config.train.recompute)
    ways = ways_to_fit(job, device, _AFTER_RUNNING_OUT * estimate.tensors)
    ways = [way for way in ways if way.host_bytes <= host_memory()]
    if not config.has_recipe:  # Or the command would choose these anew, and spend what the way has saved.
        kept = {RECOMPUTE: config.train.recompute} | ({"optim.offload": True} if config.optim.offload else {})
        ways = [way._replace(overrides=way.overrides + _untyped(kept, way.overrides)) for way in ways]
    needs_new_run = job.run.can_resume and not all(way.keeps_result for way in ways)
    return way_lines(ways) + ["A change in what is learned needs another run.dir too."] * needs_new_run


def _untyped(keys: dict[str, Any], words: list[str]) -> list[str]:
    typed = {word.partition("=")[0] for word in words}
    return as_words({key: value for key, value in keys.items() if key not in typed})
