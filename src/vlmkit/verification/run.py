"""One rank's part in `verify`. All ranks try the layout, also at the real width; then the first goes on alone."""

import dataclasses
import math
from typing import Any

from vlmkit.base.files import read_json
from vlmkit.base.text import Console, table
from vlmkit.config.keys import with_keys
from vlmkit.config.objectives import method_of, wanted_by
from vlmkit.config.schema import ParallelConfig
from vlmkit.engine import summary
from vlmkit.engine.ranks import patience
from vlmkit.job.job import Job
from vlmkit.parallel import groups
from vlmkit.resolve.settle import job_of
from vlmkit.verification import fixture
from vlmkit.verification.measure import LOSS_TOLERANCE, Comparison, compare_exactly, compare_with_noise, measure
from vlmkit.verification.real_width import Rerun, real_width_job, rerun_last_step

_STEPS = 3


def verify(job: Job, console: Console, backend_reason: str) -> dict[str, Any]:
    from vlmkit.verification.oracle import measure_transformers  # Only this task pays for importing the models.

    low, asked = "fp8" if job.config.train.precision == "fp8" else "bf16", on_fixture(job)
    device = groups.local_device(job.config.launcher.accelerator)
    groups.connect(device, job.layout.world, patience(job))
    wide, about_width = real_width_job(asked, job.config.train.precision, job.config.data.workers)
    lines = [line for line in summary.model_lines(job, None, backend_reason) if line[0] not in ("Weights", "Processor")]
    lines.append(
        ("Work", f"{_STEPS} steps of {job.config.train.global_batch} packed rows, at small width with random weights")
    )
    lines.append(about_width)
    if job.config.model.capacity_factor:
        lines.append(("Left out", "model.capacity_factor, as which tokens are dropped depends on the layout"))
    if job.config.objective:
        lines.append(("Left out", "the objective, in the comparison with transformers, which takes cross-entropy"))
    console.say(table(lines))

    grid = groups.join(asked.layout, device, job.config.train.seed)
    layout_fp32 = measure(asked, grid, _STEPS)
    layout_low = measure(_changed(asked, {"train.precision": low}), grid, 1, pin_routing=True)
    with groups.staying_connected(device):
        rerun = rerun_last_step(wide, console, backend_reason) if wide else None
    groups.leave()
    if not console.is_first_rank:
        return {}

    single = {f"parallel.{key}": value for key, value in vars(ParallelConfig()).items()}
    single |= {"launcher.nodes": 1, "launcher.devices": 1}
    single |= {"train.micro_batch": 1, "train.recompute": "none", "model.backend": "torch"}
    alone = _changed(asked, single)
    noisy = _changed(alone, {"train.precision": low, "model.backend": "te" if low == "fp8" else "torch"})
    grid = groups.join(alone.layout, device, job.config.train.seed)
    comparisons = [
        compare_exactly("layout vs one rank, fp32", layout_fp32, measure(alone, grid, _STEPS)),
        compare_with_noise(
            f"layout in {low} vs one rank",
            layout_low,
            measure(alone, grid, 1, pin_routing=True),
            measure(noisy, grid, 1, pin_routing=True),
        ),
    ]
    if extension := job.architecture.beyond_transformers:
        console.say(table([("Left out", f"transformers, whose model has no {extension}")]))
    else:
        plain = _changed(
            alone,
            {"model.router_loss": 0.0, "objective": {}, "data.train": str(fixture.fixture_folder(job) / "chats.jsonl")},
        )
        comparisons.append(
            compare_exactly("one rank vs transformers, fp32", measure(plain, grid, 1), measure_transformers(plain))
        )
    groups.leave()

    console.say(_report(comparisons, rerun))
    return {
        "passed": not any(each.first_mismatch for each in (*comparisons, rerun) if each),
        "layout": str(job.layout),
        "backend": job.config.model.backend,
        "comparisons": [_as_json(comparison) for comparison in comparisons],
        "real_width": rerun and _as_json(rerun),
    }


def _as_json(result: Comparison | Rerun) -> dict[str, Any]:
    row = dataclasses.asdict(result) | {"passed": result.first_mismatch is None}
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def _changed(job: Job, keys: dict[str, Any]) -> Job:
    return job_of(with_keys(job.config, keys), job.task)


def on_fixture(job: Job) -> Job:
    folder, wanted = fixture.fixture_folder(job), wanted_by(job.config)
    keys: dict[str, Any] = {
        "model.pretrained": str(folder / "model"),
        "model.architecture": read_json(folder / "model" / "config.json"),
        "model.capacity_factor": None,
        "model.pad_to_capacity": False,
        "data.train": str(folder / ("pairs.jsonl" if wanted.kind == "pairs" else "chats.jsonl")),
        "data.blend": None,
        "data.val_fraction": 0.0,
        "data.max_image_tokens": None,
        "data.media_root": None,
        "data.prompt": None,
        **dict.fromkeys(("data.ignore_keys", "data.answer_key", "data.rejected_key")),
        "data.seq_length": fixture.SEQ_LENGTH,
        "data.max_sample_length": 16 * fixture.SEQ_LENGTH,  # NaFlex enlarges each image to the limit.
        "data.min_pixels": None,
        "data.max_pixels": fixture.MAX_PIXELS,
        "data.pack": True,
        "data.shuffle": True,
        "data.workers": 0,
        "peft.dropout": 0.0,  # What is dropped depends on the layout.
        "train.steps": _STEPS,
        "train.precision": "fp32",
        "optim.lr": 1e-4,
        "optim.vision_lr": None,
        "optim.projector_lr": None,
    }
    if wanted.room:
        keys["objective.max_completion_length"] = fixture.ANSWER_TOKENS
    if method_of(job.config) == "grpo":
        keys |= {"objective.rewards": [f"{fixture.__name__}.reward"], "objective.reward_weights": None}
    return _changed(job, keys)


def _report(comparisons: list[Comparison], rerun: Rerun | None) -> str:
    lines = ["", f"{'':<32}{'loss':>10}{'difference':>12}{'limit':>9}{'gradient':>10}  worst tensor"]
    for each in comparisons:
        figures = (
            f"{each.loss:>10.6f}{each.loss_difference:>12.1e}{each.loss_limit:>9.0e}{each.gradient_difference:>10.1%}"
        )
        lines.append(f"{each.title:<32}{figures}  {each.worst_tensor}")
    if rerun:
        lines.append(f"{rerun.title:<32}{rerun.loss:>10.6f}{rerun.loss_difference:>12.1e}{LOSS_TOLERANCE:>9.0e}")
    lines += ["(gradient: the worst tensor's difference, as a share of its limit)", ""]
    failed = (result for result in (*comparisons, rerun) if result and result.first_mismatch)
    failures = [f"MISMATCH in {result.title}: first in {result.first_mismatch}" for result in failed]
    return "\n".join(lines + (failures or ["All equal."]))
