"""Keep the latest step's tokens for each expert, for the report."""

import json
import math
import time

from lightning.pytorch import Callback, Trainer

from vlmkit.base.files import write_whole
from vlmkit.training.module import VisionLanguageModule

_SECONDS_BETWEEN_WRITES = 30


class ExpertLoadWriter(Callback):
    def __init__(self, module: VisionLanguageModule) -> None:
        self._module, self._written = module, -math.inf

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        is_due = trainer.should_stop or time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES
        if trainer.is_global_zero and is_due and (layers := self._module.engine.expert_tokens):
            self._written = time.monotonic()
            write_whole(self._module.job.run.expert_load, json.dumps({"step": trainer.global_step, "layers": layers}))
