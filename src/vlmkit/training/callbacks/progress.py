"""Lightning callbacks: metrics and the progress bar."""

import json
import math
import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tqdm import tqdm

from vlmkit.base.console import Console
from vlmkit.base.files import write_whole
from vlmkit.engine.throughput import Throughput
from vlmkit.runs.folder import RunFolder

_SECONDS_BETWEEN_LINES = 15


def validation_line(step: int, module: Any) -> dict[str, Any]:
    return {"step": step} | {f"val_{name}": value for name, value in module.validation_results().items()}


def append_metrics(run: RunFolder, metrics: dict[str, Any]) -> None:
    line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN.
    with run.metrics.open("a") as stream:
        stream.write(json.dumps(line) + "\n")


class RunTensorBoard(TensorBoardLogger):
    def __init__(self, run: RunFolder, resumed_step: int) -> None:
        super().__init__(run.path, "tensorboard", version="", default_hp_metric=False, purge_step=resumed_step + 1)

    @property
    def log_dir(self) -> str:
        return self.root_dir  # Lightning's would expand a $NAME in the run's path, and write elsewhere.


class MetricsWriter(Callback):
    """Appends to metrics.jsonl, and gives the same values to the trainer's loggers."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._throughput = Throughput(module.job, module.engine.grid)
        if trainer.is_global_zero:  # Steps after the checkpoint are about to be taken again.
            kept = (line for line in self._run.read_metrics() if line["step"] <= trainer.global_step)
            write_whole(self._run.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = outputs["metrics"]
        metrics |= self._throughput.of_step(batch.micro_batches, metrics["step_seconds"])
        self._write(trainer, metrics)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._write(trainer, validation_line(trainer.global_step, module))

    def _write(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if trainer.is_global_zero:
            append_metrics(self._run, metrics)
        for logger in trainer.loggers:
            logger.log_metrics({name: value for name, value in metrics.items() if name != "step"}, metrics["step"])


class Progress(Callback):
    """One bar on a terminal, and a line now and then in a file."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar: tqdm[Any] | None = None
        self._last_line = -float("inf")
        self.skipped = 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self._console.interactive:
            shape = "step {n}/{total} |{bar:20}| {elapsed}<{remaining}{postfix}"
            total, out = module.data.total_steps, self._console.out
            self._bar = tqdm(total=total, initial=trainer.global_step, file=out, bar_format=shape, ascii=" =")

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = outputs["metrics"]
        self.skipped += metrics.get("skipped_samples", 0)
        epochs = module.job.config.train.epochs
        status = f"epoch {batch.cursor.epoch + 1}{f'/{epochs}' if epochs else ''}, "
        status += f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        status += f", {self.skipped} skipped" * bool(self.skipped)
        if self._bar:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif trainer.should_stop or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(f"step {metrics['step']}/{module.data.total_steps}: {status}")

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.say(f"step {trainer.global_step}: validation {describe_results(module.validation_results())}")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._bar:
            self._bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def say(self, line: str) -> None:
        """Print a line above the bar."""
        tqdm.write(line, file=self._console.out)
        self._console.out.flush()


def describe_results(results: dict[str, float]) -> str:
    exact = f", exact match {results['exact_match']:.1%}" if "exact_match" in results else ""
    skipped = f", {results['skipped_samples']:,} skipped" if "skipped_samples" in results else ""
    return f"loss {results['loss']:.4f}{exact} on {results['samples']:,} samples{skipped}"
