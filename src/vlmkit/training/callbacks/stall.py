"""Sign that the run is alive, so that a stuck one can be ended."""

from typing import Any

from lightning.pytorch import Callback

from vlmkit.base.interrupts import heartbeat


class StallGuard(Callback):
    """Beats after each batch. The launcher's watch in each rank ends the job when a beat is overdue."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds

    def _beat(self, *details: Any, **more: Any) -> None:
        if self._seconds:
            heartbeat.beat(self._seconds)

    def _rest(self, *details: Any, **more: Any) -> None:
        heartbeat.rest()

    on_train_start = on_train_batch_start = on_train_batch_end = on_validation_start = on_validation_batch_end = _beat
    teardown = on_exception = _rest
