"""End a run that cannot go on: one whose loss or gradient is not finite, or one that is stuck."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from vlmkit.base.errors import RunError
from vlmkit.base.process import heartbeat
from vlmkit.base.text import shown
from vlmkit.data.loader import StepBatch
from vlmkit.engine.ranks import from_all
from vlmkit.training.strategy import MegatronStrategy

_SAMPLES_SHOWN = 8


class NonFiniteGuard(Callback):
    """The optimizer skips an update that is not finite. This names the samples, and ends a run where it persists."""

    def __init__(self, strategy: MegatronStrategy, say: Callable[[str], None]) -> None:
        self._strategy, self._module, self._say = strategy, strategy.module, say
        self._limit = strategy.job.config.train.max_skipped_updates
        self._log = strategy.job.run.logs / "skipped_updates.log"
        self._in_a_row = 0

    def on_train_batch_end(
        self, trainer: Trainer, _: LightningModule, outputs: object, batch: StepBatch, index: int
    ) -> None:
        metrics = self._module.metrics
        self._in_a_row = self._in_a_row + 1 if metrics.get("skipped_update") else 0
        if not self._in_a_row:
            return
        suspects, everything = zip(*from_all((self._module.sources_of_bad_loss(batch), batch.sources)), strict=True)
        shares = suspects if any(suspects) else everything  # A gradient cannot be traced to a micro-batch.
        names = list(dict.fromkeys(shown(name) for share in shares for name in share))
        found = f"step {metrics['step']} has loss {metrics['loss']:.4f} and gradient norm {metrics['grad_norm']:.4f}"
        if trainer.is_global_zero:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("a", errors="backslashreplace") as stream:
                stream.write("\n  ".join([found, *names]) + "\n")
        found += f", from {', '.join(names[:_SAMPLES_SHOWN])}"
        if len(names) > _SAMPLES_SHOWN:
            found += f" and {len(names) - _SAMPLES_SHOWN:,} more, listed in {shown(self._log)}"
        if self._in_a_row > self._limit:
            self._strategy.finish_saving()
            raise RunError(
                f"{found}. That is {self._in_a_row} in a row, with train.max_skipped_updates={self._limit}. No such "
                "update was applied; go on from the last checkpoint with a lower optim.lr, or train.precision=fp32"
            )
        self._say(f"Warning: {found}. Its update is skipped.")

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._in_a_row = state_dict["in_a_row"]


class StallGuard(Callback):
    """Beats after each batch. The launcher's watch in each rank ends the job when a beat is overdue."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds

    def _beat(self, *details: Any, **more: Any) -> None:
        heartbeat.beat(self._seconds)

    def _rest(self, *details: Any, **more: Any) -> None:
        heartbeat.rest()

    on_train_start = on_train_batch_start = on_train_batch_end = on_validation_start = on_validation_batch_end = _beat
    teardown = on_exception = _rest
