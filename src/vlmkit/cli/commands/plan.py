"""`vlmkit plan`."""

import argparse
import gc
import json
import shlex
from collections.abc import Iterator
from typing import Any

from vlmkit.cli.commands import add_command
from vlmkit.planning.devices import GPUS

_PARTS = ("parameters", "gradients", "optimizer", "decoder", "tower", "loss", "buffers", "peak")


def register(subparsers: Any) -> None:
    purpose = "Memory on each device, and the layouts that fit."
    parser = add_command(subparsers, "plan", plan, purpose, overrides=True, json=True)
    parser.add_argument("--gpu", help=f"{', '.join(GPUS)}, or a memory size such as 24GB; the same as plan.gpu=")


def plan(arguments: argparse.Namespace) -> int:
    from vlmkit.launch.start import sample_sizes
    from vlmkit.resolve.plan import plan

    gc.disable()  # The search makes many objects and the process ends at once.
    gpu = [] if arguments.gpu is None else [f"plan.gpu={arguments.gpu}"]
    facts = plan([*arguments.overrides, *gpu], sample_sizes)
    print(json.dumps(facts) if arguments.json else "\n".join([*_job(facts), "", *_memory(facts), "", *_advice(facts)]))
    return 0


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def _job(facts: dict[str, Any]) -> Iterator[str]:
    rows, nodes, count = facts["assumed"], facts["nodes"], facts["micro_batches"]
    sent = ", ".join(f"{axis} {_size(size)}" for axis, size in facts["sent_bytes"].items() if size)
    images, supervised = (f"{100 * rows[share]:.3g}%" for share in ("image_share", "supervised_share"))
    lines = {
        "Model": f"{facts['recipe']}: {facts['parameters']:,} parameters, {facts['trainable_parameters']:,} trainable"
        + (f", {idle:,} only copied into the export" if (idle := facts["carried_parameters"]) else ""),
        "Devices": f"{facts['devices']:,} x {facts['device']}, on {nodes} node{'s' * (nodes > 1)}",
        "Layout": f"{facts['layout']}, recompute={facts['recompute']}, {facts['precision']}",
        "Backend": facts["backend"],
        "Assumed": f"rows of {rows['row_tokens']:,} tokens in samples of {rows['sample_tokens']:,}, "
        f"{images} image tokens, {supervised} supervised (the plan.* keys)",
        "Step": f"{facts['flops_per_step']:.3g} FLOPs, {count} micro-batch{'es' * (count > 1)} on each rank, "
        f"pipeline bubble {facts['pipeline_bubble']:.0%}, estimated {_seconds(facts['estimated_step_seconds'])}",
        "Sent": f"{sent}, by a rank in a step" if sent else "nothing",
        "Checkpoint": _size(facts["checkpoint_bytes"]),
    }
    yield from facts["notes"]
    yield from (f"{label:<12}{text}" for label, text in lines.items())


def _memory(facts: dict[str, Any]) -> Iterator[str]:
    unit, shift = ("GiB", 30) if facts["peak_bytes"] >= 2**30 else ("MiB", 20)
    yield f"{unit} on the fullest rank of each stage; decoder, tower and loss are activations:"
    yield "  stage  layers" + "".join(f"{part:>11}" for part in _PARTS)
    for number, stage in enumerate(facts["stages"]):
        sizes = "".join(f"{stage[f'{part}_bytes'] / 2**shift:>11,.2f}" for part in _PARTS)
        yield f"{number:>7}{stage['layers']:>8}{sizes}"
    needed, allowance = facts["needed_bytes"], facts["allowance_bytes"]
    whose = ("the processes and the system", "on a node") if facts["device"] == "CPU" else ("CUDA", "on a device")
    yield (
        f"{'Fits' if facts['fits'] else 'Does not fit'}: {_size(needed - allowance)} of tensors and an allowance of "
        f"{_size(allowance)} for {whose[0]} make {_size(needed)}, of {_size(facts['device_bytes'])} {whose[1]}."
    )


def _advice(facts: dict[str, Any]) -> Iterator[str]:
    fixed = f" with {shlex.join(facts['fixed'])}" * bool(facts["fixed"])
    from vlmkit.resolve.ways import Way, way_lines

    yield from way_lines([Way(**each) for each in facts["ways"]])
    if facts["layouts"]:
        yield f"The fastest layouts that fit{fixed}. Times are estimates, to rank them by:"
        yield f"{'step':>10}{'peak':>11}  overrides"
        for each in facts["layouts"]:
            time, peak = _seconds(each["estimated_step_seconds"]), _size(each["peak_bytes"])
            yield f"{time:>10}{peak:>11}  {shlex.join(each['overrides'])}"
    elif not facts["fits"]:
        yield f"No layout{fixed} fits {facts['devices']:,} x {facts['device']}."
        if facts["fewest"]:
            yield "The fewest that do, and the ways of training less that lower it:"
            yield f"{'devices':>10}{'peak':>11}  overrides"
            for each in facts["fewest"]:
                yield f"{each['devices']:>10,}{_size(each['peak_bytes']):>11}  {shlex.join(each['overrides'])}"
        elif not facts["ways"]:
            yield "Check the plan.* keys, lower data.seq_length or train.micro_batch, or train less, as with peft=lora."
