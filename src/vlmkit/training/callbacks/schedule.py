"""Set the coming step's rates and number before other callbacks look at them."""

from lightning.pytorch import Callback, Trainer

from vlmkit.training.module import VisionLanguageModule


class Schedule(Callback):
    def __init__(self, module: VisionLanguageModule) -> None:
        self._module = module

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self.on_train_batch_start(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        step = trainer.global_step + 1
        self._module.optimizer.scale_rates(self._module.rate_factor(step))
        # Loggers file callbacks' figures under this count. Lightning's starts at 0, and metrics.jsonl's at 1.
        trainer.fit_loop.epoch_loop._batches_that_stepped = step
