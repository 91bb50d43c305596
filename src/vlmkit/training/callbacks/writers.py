"""Write into the run folder: metrics.jsonl, whose lines the loggers get too, the experts' load, scores and traces."""

import json
import math
import time
from collections.abc import Callable

import torch
from lightning.pytorch import Callback, Trainer

from vlmkit.base.files import write_whole
from vlmkit.base.text import shown
from vlmkit.objectives.post_training import PostTraining
from vlmkit.runs.run import GROUPS_FORMAT
from vlmkit.training.module import VisionLanguageModule

_SECONDS_BETWEEN_WRITES = 30
_WARM_UP_STEPS = 2


class MetricsWriter(Callback):
    """Lightning's own way to the loggers would repeat a stale figure, and lose the step at which a signal stops."""

    def __init__(self, module: VisionLanguageModule) -> None:
        self._module, self._run = module, module.job.run

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_global_zero and trainer.global_step:  # Steps after the checkpoint are about to be taken again.
            kept = (line for line in self._run.read_metrics() if line["step"] <= trainer.global_step)
            write_whole(self._run.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._write(trainer, self._module.metrics)

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        self._write(trainer, {"step": self._module.steps_trained} | self._module.validation_metrics())

    def _write(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.is_global_zero:
            line = {name: each if math.isfinite(each) else None for name, each in metrics.items()}  # JSON has no NaN.
            with self._run.metrics.open("a") as stream:
                stream.write(json.dumps(line) + "\n")
        for logger in trainer.loggers:
            logger.log_metrics({name: value for name, value in metrics.items() if name != "step"}, int(metrics["step"]))


class StepWriter(Callback):
    """Now and then, keeps what the report shows of one step: the experts' load, and groups of answers."""

    def __init__(self, module: VisionLanguageModule) -> None:
        self._module, self._written = module, -math.inf

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        is_due = trainer.should_stop or time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES
        if not (trainer.is_global_zero and is_due):
            return
        engine, run, step, self._written = (
            self._module.engine,
            self._module.job.run,
            trainer.global_step,
            time.monotonic(),
        )
        if engine.expert_tokens:
            write_whole(run.expert_load, json.dumps({"step": step, "layers": engine.expert_tokens}))
        if isinstance(engine.objective, PostTraining) and (groups := engine.objective.examples()):
            write_whole(run.groups, json.dumps({"format": GROUPS_FORMAT, "step": step, "groups": groups}))


class ScoreWriter(Callback):
    """Keeps the scores of the start, of each checkpoint and of the latest validation, and that one's sample answers."""

    def __init__(self, module: VisionLanguageModule) -> None:
        self._module, self._run = module, module.job.run

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        run, step, validation = self._run, self._module.steps_trained, self._module.validation
        if not trainer.is_global_zero:
            return
        validation.keep_scores("val")
        for old in set(run.scored_steps("val")) - {0, step, *run.saved_steps()}:
            run.sheet("val", old).unlink()
        if validation.examples:
            write_whole(run.samples, json.dumps({"step": step, "samples": validation.examples}))


class Profile(Callback):
    """With `profile=true`, traces one step of each launch, on one rank of each pipeline stage."""

    def __init__(self, module: VisionLanguageModule, say: Callable[[str], None]) -> None:
        self._module, self._job, self._say, self._step = module, module.job, say, 0
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._step = min(trainer.global_step + _WARM_UP_STEPS + 1, self._module.data.total_steps)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step + 1 == self._step and trainer.global_rank % self._job.layout.ranks_per_stage == 0:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if profiler := self._profiler:
            self._profiler = None
            profiler.stop()
            trace = self._job.run.path / "profile" / f"step_{self._step}_rank_{trainer.global_rank}.json"
            trace.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))
            self._say(f"Wrote the profiler's trace of step {self._step} to {shown(trace)}")
            self._module.restart_clock()
