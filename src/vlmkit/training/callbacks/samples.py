"""Keep the latest answers to a few validation samples, for the report."""

import json

from lightning.pytorch import Callback, Trainer

from vlmkit.base.files import write_whole
from vlmkit.training.module import VisionLanguageModule


class SampleWriter(Callback):
    def __init__(self, module: VisionLanguageModule) -> None:
        self._module, self._run = module, module.job.run

    def on_validation_epoch_end(self, trainer: Trainer, *_: object) -> None:
        samples = self._module.examiner.examples()
        if trainer.is_global_zero:
            write_whole(self._run.samples, json.dumps({"step": self._module.steps_trained, "samples": samples}))
