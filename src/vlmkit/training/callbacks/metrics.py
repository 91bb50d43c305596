"""Append to metrics.jsonl, and give each line to the trainer's loggers."""

import json
import math

from lightning.pytorch import Callback, Trainer

from vlmkit.base.files import write_whole
from vlmkit.training.module import VisionLanguageModule


class MetricsWriter(Callback):
    """Lightning's own way to the loggers would repeat a stale figure, and lose the step at which a signal stops."""

    def __init__(self, module: VisionLanguageModule) -> None:
        self._module, self._run = module, module.job.run

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.is_global_zero:  # Steps after the checkpoint are about to be taken again.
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
