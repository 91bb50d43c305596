"""All that `vlmkit plan` says of a command line, as the values of its JSON."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.compose import Command, compose
from vlmkit.config.schema import Config, FreezeConfig, ParallelConfig, PeftConfig
from vlmkit.job.job import Job
from vlmkit.job.trainable import what_trains
from vlmkit.planning.blocks import planned_backend
from vlmkit.planning.devices import device_of
from vlmkit.planning.estimate import Estimate, Planner, planner_of
from vlmkit.planning.memory import checkpoint_bytes
from vlmkit.planning.search import Search, as_words, keys_of, worth_typing
from vlmkit.planning.timing import bubble
from vlmkit.planning.work import FlopCount, assumed_rows
from vlmkit.resolve.defaults import SampleSizes
from vlmkit.resolve.fit import CHOSEN, fixed_keys, leaves_layout_open
from vlmkit.resolve.idle_keys import idle_keys
from vlmkit.resolve.machine import is_elsewhere
from vlmkit.resolve.settle import Measure, job_for
from vlmkit.resolve.ways import ways_to_fit

_LAYOUTS_SHOWN = 5
_LESS_TRAINING: dict[str, dict[str, Any]] = {
    "freeze=vision": {"freeze": FreezeConfig(vision=True)},
    "peft=lora": {"peft": PeftConfig(method="lora")},
    "freeze=projector_only": {"freeze": FreezeConfig(language=True, vision=True)},
}


def plan(words: Sequence[str], measure: Measure = lambda job: None) -> dict[str, Any]:
    command = compose(words)
    typed, (job, notes) = command.config, _planned_job(words, command, None)
    data, stated = job.config.data, job.config.plan
    is_assumed = job.awaits_data or not (data.pack or stated.row_tokens or stated.sample_tokens)
    if is_assumed and (data.train or data.blend):
        job, notes = _planned_job(words, command, measure(job))
    notes = [*idle_keys(job, command.typed), *notes]
    config, layout = job.config, job.layout
    device = device_of(config, is_elsewhere(config))
    planner, fixed = planner_of(job, device), fixed_keys(config, command.typed)
    estimate, search = planner.estimate(layout, config.train.recompute), Search(planner, fixed)
    best = search.best(layout.world, _LAYOUTS_SHOWN)
    return {
        "recipe": config.name,
        "parameters": job.architecture.parameters + job.architecture.carried_parameters,
        "carried_parameters": job.architecture.carried_parameters,
        "trainable_parameters": job.trainable_parameters,
        "precision": config.train.precision or "bf16",
        "backend": planned_backend(job),
        "device": device.name,
        "device_bytes": device.memory,
        "notes": notes,
        "assumed": asdict(assumed_rows(config, job.architecture)),
        **_described(estimate, planner, typed),
        "allowance_bytes": round(estimate.allowance),
        "needed_bytes": round(estimate.needed),
        "stages": [
            {"layers": sum(layout.stage_layers[number :: layout.stages]), "peak_bytes": round(sum(stage))}
            | {f"{name}_bytes": round(size) for name, size in stage._asdict().items()}
            for number, stage in enumerate(estimate.stages)
        ],
        "flops_per_step": round(FlopCount(job).of_work(planner.work) * layout.dp * estimate.micro_batches),
        "sent_bytes": {
            axis: round(size) for axis, size in planner.step_traffic(layout, estimate.recompute)._asdict().items()
        },
        "checkpoint_bytes": checkpoint_bytes(job),
        "fixed": as_words(fixed),
        "ways": [] if estimate.fits else [way._asdict() for way in ways_to_fit(job, device)],
        "layouts": [_described(each, planner, typed) for each in best],
        "fewest": [] if best or estimate.fits or device.is_cpu else _fewest(search, typed),
    }


def _planned_job(words: Sequence[str], command: Command, sizes: SampleSizes | None) -> tuple[Job, list[str]]:
    """Return the job, and a remark if `auto` chose its layout. A recipe's own need not suit a cluster."""
    notes: list[str] = []
    try:
        return job_for(command, for_plan=True, sizes=sizes, say=notes.append), notes
    except InputError as clash:
        if any(word.startswith("parallel") and "overlap" not in word for word in words):
            raise
        try:
            auto = ParallelConfig(auto=True, overlap=command.config.parallel.overlap)
            job = job_for(replace(command, config=replace(command.config, parallel=auto)), for_plan=True, sizes=sizes)
        except InputError:
            raise clash from None
        reason = str(clash).partition(";")[0]
        return job, [f"This is the layout of parallel=auto, as the recipe's does not suit: {reason}"]


def _described(estimate: Estimate, planner: Planner, typed: Config) -> dict[str, Any]:
    job, layout = planner.job, estimate.layout
    devices = min(layout.world, planner.per_node)
    nodes, config = layout.world // devices, job.config
    overrides = [f"plan.gpu={config.plan.gpu}"] if config.plan.gpu else []
    if leaves_layout_open(typed):
        overrides += as_words(CHOSEN)
    if any((nodes, devices) != (each.nodes, each.devices) for each in (config.sized_for, config.launcher)):
        overrides += [f"launcher.nodes={nodes}", f"launcher.devices={devices}"]
    return {
        "nodes": nodes,
        "devices_per_node": devices,
        "devices": layout.world,
        "layout": str(layout),
        "recompute": estimate.recompute,
        "overrides": overrides + worth_typing(keys_of(estimate, job.architecture.decoder.layers), config, typed),
        "micro_batches": estimate.micro_batches,
        "pipeline_bubble": bubble(layout, estimate.micro_batches),
        "estimated_step_seconds": estimate.seconds,
        "peak_bytes": round(estimate.peak),
        "fits": estimate.fits,
    }


def _fewest(search: Search, typed: Config) -> list[dict[str, Any]]:
    """Return the least cluster for the job as it is, then for each way of training less that lowers that."""
    job, device, results = search.planner.job, search.planner.device, []
    per_node = max(search.planner.per_node, job.config.sized_for.devices)
    planner = Planner(job, device, per_node)
    if own := Search(planner, search.fixed).fewest():
        results.append(_on_cluster(own, planner, typed, None))
    for word, change in _LESS_TRAINING.items():
        config = replace(job.config, **change)
        try:
            less = Job(job.task, config, job.architecture, job.layout, *what_trains(config, job.architecture))
        except InputError:  # LoRA finds no target in what is left.
            continue
        if 0 < less.trainable_parameters < job.trainable_parameters:
            lighter = Planner(less, device, per_node)
            if found := Search(lighter, search.fixed).fewest(below=own.layout.world if own else None):
                results.append(_on_cluster(found, lighter, typed, word))
    return results


def _on_cluster(estimate: Estimate, planner: Planner, typed: Config, change: str | None) -> dict[str, Any]:
    entry = _described(estimate, planner, typed)
    return entry | {"change": change, "overrides": [*filter(None, [change]), *entry["overrides"]]}
