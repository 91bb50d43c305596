"""With `profile=true`, trace one step of each launch, on one rank of each pipeline stage."""

from collections.abc import Callable

import torch
from lightning.pytorch import Callback, Trainer

from vlmkit.base.text import shown
from vlmkit.training.module import VisionLanguageModule

_WARM_UP_STEPS = 2


class Profile(Callback):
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
