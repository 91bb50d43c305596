"""Show progress: one bar on a terminal, and a line now and then in a file."""

import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from vlmkit.base.text import Console
from vlmkit.scoring.wording import describe_results, learns_nothing
from vlmkit.training.module import VisionLanguageModule

_SECONDS_BETWEEN_LINES = 15


class Progress(Callback):
    def __init__(self, module: VisionLanguageModule, console: Console) -> None:
        self._module, self._data, self._console = module, module.data, console
        self._bar: tqdm[Any] | None = None
        self._last_line = -float("inf")
        self._skipped = 0.0
        self._equal_shares: list[float] = []

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        if self._console.interactive:
            shape = "step {n}/{total} |{bar:20}| {elapsed}<{remaining}{postfix}"
            total, out = self._data.total_steps, self._console.out
            self._bar = tqdm(total=total, initial=trainer.global_step, file=out, bar_format=shape, ascii=" =")

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        metrics, epochs = self._module.metrics, self._module.job.config.train.epochs
        self._skipped += metrics.get("skipped_samples", 0)
        status = f"epoch {self._data.cursor.epoch + 1}{f'/{epochs}' if epochs else ''}, "
        status += "".join(f"{name} {metrics[name]:.4f}, " for name in ("loss", "reward") if name in metrics)
        status += f"{metrics['tokens_per_second']:,.0f} tokens/s"
        if self._skipped:
            status += f", {self._skipped:.0f} skipped"
        if self._bar:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif trainer.should_stop or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(f"step {metrics['step']}/{self._data.total_steps}: {status}")
        if "equal_share" in metrics:
            self._watch_rewards(metrics["equal_share"], trainer.should_stop)

    def _watch_rewards(self, equal_share: float, is_last: bool) -> None:
        """After 10, 100 and 1,000 steps, and at the end."""
        self._equal_shares.append(equal_share)
        is_due = is_last or len(self._equal_shares) in (10, 100, 1000)
        if is_due and (warning := learns_nothing(self._equal_shares)):
            self.say(f"Warning: {warning}")

    def on_validation_end(self, *_: object) -> None:
        validation = self._module.validation
        self.say(f"step {self._module.steps_trained}: validation {describe_results(validation.results)}")
        for warning in [*validation.faults(), *validation.warnings()]:
            self.say(f"Warning: {warning}")

    def on_train_end(self, *_: object) -> None:
        if self._bar:
            self._bar.close()

    def on_exception(self, *_: object) -> None:
        self.on_train_end()

    def say(self, line: str) -> None:
        """Print a line above the bar."""
        tqdm.write(line, file=self._console.out)
        self._console.out.flush()


class ValidationProgress(Callback):
    """A validation that is over in a moment shows nothing."""

    def __init__(self, module: VisionLanguageModule, console: Console) -> None:
        self._module, self._console, self._last_line = module, console, 0.0

    def on_validation_start(self, *_: object) -> None:
        self._last_line = time.monotonic()

    def on_validation_batch_end(self, *_: object) -> None:
        self._show("took the loss of", self._module.validation.totals.samples)

    def on_answers(self, *_: object) -> None:
        self._show("answered", len(self._module.validation.answered))

    def _show(self, what: str, done: int) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            total = self._module.validation.count
            tqdm.write(f"validation: {what} {done:,} of {total:,} samples", file=self._console.out)
            self._console.out.flush()
