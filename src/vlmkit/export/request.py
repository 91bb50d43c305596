"""What `vlmkit export` is asked for, checked as far as that can be done at once. Imports no torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.config.sections.model import ModelConfig
from vlmkit.export.destination import Destination
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import SOURCE_KEYS
from vlmkit.resolve.settle import job_of
from vlmkit.runs.run import Run

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class ExportRequest:
    run_dir: Path
    out: Path
    step: int | str | None = None  # A number, "best", or None for the latest that is sound.
    dtype: str | None = None  # As torch names it. None is the run's.
    adapter: bool = False
    overwrite: bool = False
    shard_bytes: int = 5 * 10**9
    compare_logits: bool = True


def checked(request: ExportRequest) -> tuple[Job, Destination]:
    if not (run := Run.find(request.run_dir)):
        raise InputError(f"{request.run_dir} is not a run folder; give the run.dir of a `vlmkit train`")
    run.step(request.step)
    job = job_of(run.recorded, Task.EVAL)
    if request.adapter and not job.adapters:
        raise InputError(f"--adapter needs a run with peft=lora, and {run.path} trained whole weights; drop --adapter")
    if request.adapter and (feature := job.architecture.beyond_transformers):
        raise InputError(f"peft runs on transformers' model, which has no {feature}; drop --adapter")
    out = request.out.resolve()
    if out.is_relative_to((run.path / "checkpoints").resolve()):
        raise InputError(f"{out} lies among the run's checkpoints; choose another OUT_DIR")
    needed = {run.path: "the run"} | {
        Path(source): f"the run's model.{key}"
        for model in lineage(job.config.model)
        for key in SOURCE_KEYS
        if (source := getattr(model, key)) and Path(source).is_absolute()
    }
    destination = Destination(out, request.overwrite, needed)
    destination.check()
    return job, destination


def lineage(model: ModelConfig, seen: frozenset[str] = frozenset()) -> Iterator[ModelConfig]:
    """Yield these settings, then those of the runs that they start from, as far as those are still there."""
    yield model
    for source in dict.fromkeys(getattr(model, key) for key in SOURCE_KEYS):
        with contextlib.suppress(InputError):
            if source and source not in seen and (run := Run.find(source)):
                yield from lineage(run.recorded.model, seen | {source})
