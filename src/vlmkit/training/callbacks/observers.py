"""Callbacks that look inside a step: the experts' load, and torch's profiler."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from vlmkit.base.files import write_whole
from vlmkit.base.text import shown
from vlmkit.job.job import Job

_SECONDS_BETWEEN_WRITES = 30
_WARM_UP_STEPS = 2


def observers(job: Job, say: Callable[[str], None]) -> list[Callback]:
    """They add to a step's metrics, so they go before whatever writes those."""
    wanted = [(ExpertLoad(job), job.architecture.decoder.experts), (Profile(job, say), job.config.profile)]
    return [callback for callback, is_wanted in wanted if is_wanted]


class ExpertLoad(Callback):
    def __init__(self, job: Job) -> None:
        self._path, self._written = job.run.expert_load, -math.inf

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        layers = module.engine.expert_tokens
        busiest = [max(tokens) * len(tokens) / max(1, sum(tokens)) for tokens in layers.values()]
        outputs["metrics"]["expert_load"] = sum(busiest) / len(busiest)
        is_due = trainer.should_stop or time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES
        if trainer.is_global_zero and is_due:
            self._written = time.monotonic()
            write_whole(self._path, json.dumps({"step": trainer.global_step, "layers": layers}))


class Profile(Callback):
    """Traces one step of each launch, on one rank of each pipeline stage."""

    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._job, self._say, self._step = job, say, 0
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = min(trainer.global_step + _WARM_UP_STEPS + 1, module.data.total_steps)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step + 1 == self._step and trainer.global_rank % self._job.layout.ranks_per_stage == 0:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if profiler := self._profiler:
            self._profiler = None
            profiler.stop()
            trace = self._job.run.path / "profile" / f"step_{self._step}_rank_{trainer.global_rank}.json"
            trace.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))
            self._say(f"Wrote the profiler's trace of step {self._step} to {shown(trace)}")
            module.restart_clock()
