"""Lightning callbacks: metrics, checkpoints and the progress bar."""

import json
import time
from typing import Any, TextIO

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from vlmkit.config.run_folder import RunFolder, write_whole
from vlmkit.config.sections.training import CheckpointConfig
from vlmkit.weights.checkpoint import remove_checkpoint

_SECONDS_BETWEEN_LINES = 15


class MetricsWriter(Callback):
    """Appends to metrics.jsonl, and gives the same values to the trainer's loggers."""

    def __init__(self, run: RunFolder) -> None:
        self._path = run.metrics

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:  # Steps after the checkpoint are about to be taken again.
            lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
            kept = (line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= trainer.global_step)
            write_whole(self._path, "".join(kept))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._write(trainer, outputs["metrics"])

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        results = {f"val_{name}": value for name, value in module.validation_results().items()}
        self._write(trainer, {"step": trainer.global_step} | results)

    def _write(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if trainer.is_global_zero:
            with self._path.open("a") as stream:
                stream.write(json.dumps(metrics) + "\n")
        for logger in trainer.loggers:
            logger.log_metrics({name: value for name, value in metrics.items() if name != "step"}, metrics["step"])


class Checkpointer(Callback):
    """Saves once a step's validation is done too, so that a checkpoint stands for every line up to its step."""

    def __init__(self, run: RunFolder, config: CheckpointConfig, val_every: int | None) -> None:
        """`val_every` is None where there is no validation."""
        self._run, self._config, self._val_every = run, config, val_every

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._val_every is None or not self._is_due(trainer, self._val_every):
            self._save_if_due(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._save_if_due(trainer, module)

    @staticmethod
    def _is_due(trainer: Trainer, every: int) -> bool:
        return trainer.should_stop or (every > 0 and trainer.global_step % every == 0)

    def _save_if_due(self, trainer: Trainer, module: Any) -> None:
        if self._is_due(trainer, self._config.every):
            trainer.save_checkpoint(self._run.checkpoint(trainer.global_step), weights_only=False)
            if trainer.is_global_zero:
                for step in self._run.saved_steps()[: -self._config.keep]:
                    remove_checkpoint(self._run.checkpoint(step))
            module.restart_clock()


class Progress(Callback):
    """One bar on a terminal, and a line now and then in a file."""

    def __init__(self, out: TextIO, interactive: bool) -> None:
        self._out, self._interactive = out, interactive
        self._bar: tqdm[Any] | None = None
        self._last_line = -float("inf")
        self.skipped = 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self._interactive:
            shape = "step {n}/{total} |{bar:20}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(
                total=module.data.total_steps, initial=trainer.global_step, file=self._out, bar_format=shape, ascii=" ="
            )

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = outputs["metrics"]
        self.skipped += metrics.get("skipped_samples", 0)
        status = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        status += f", {self.skipped} skipped" * bool(self.skipped)
        if self._bar:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif trainer.should_stop or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._say(f"step {metrics['step']}/{module.data.total_steps}: {status}")

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._say(f"step {trainer.global_step}: validation {describe_results(module.validation_results())}")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._bar:
            self._bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def _say(self, line: str) -> None:
        tqdm.write(line, file=self._out)
        self._out.flush()


def describe_results(results: dict[str, float]) -> str:
    exact = f", exact match {results['exact_match']:.1%}" if "exact_match" in results else ""
    skipped = f", {results['skipped_samples']:,} skipped" if "skipped_samples" in results else ""
    return f"loss {results['loss']:.4f}{exact} on {results['samples']:,} samples{skipped}"
