"""When a run saves, and how it stops on a signal."""

import contextlib
import math
import signal

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from vlmkit.base.errors import BadSamples
from vlmkit.base.process import STOP_SIGNALS, handling, stop_request
from vlmkit.engine.ranks import from_all, was_validated
from vlmkit.scoring.names import best_figure
from vlmkit.training import callback_states
from vlmkit.training.strategy import MegatronStrategy


class Stopped(Exception):
    """All ranks have saved the same step after a signal, and leave the loop."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class Checkpointer(Callback):
    """Saves before a step's validation, so that a failure there loses no training."""

    def __init__(self, strategy: MegatronStrategy, handlers: contextlib.ExitStack) -> None:
        """The signal handlers stay until `handlers` is closed."""
        self._strategy, self._module, self._job, self._handlers = strategy, strategy.module, strategy.job, handlers
        self._saved_step, self._saved_states, self._has_validated = 0, "", False

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        # Until now there was nothing to save, and a signal ended the process.
        self._handlers.enter_context(handling(STOP_SIGNALS, stop_request.note))
        self._handlers.callback(setattr, stop_request, "number", 0)
        self._saved_step = step = trainer.global_step
        self._saved_states = self._strategy.states_of_callbacks()
        if step and self._validation_is_due(trainer) and not was_validated(self._job.run, step):
            trainer.validating = True  # A signal or a failure cut it short.
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._stop_if_asked(trainer)
        self._strategy.finish_saving(wait=False)
        if self._is_due(trainer, self._job.config.checkpoint.every):
            # A first validation is the likeliest to fail, and would take a save in the background with it.
            untried = self._validation_is_due(trainer) and not self._has_validated
            self._save(trainer, background=not (trainer.should_stop or untried))
            self._module.restart_clock()

    def on_validation_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._stop_if_asked(trainer)

    on_answers = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        self._has_validated = True
        if trainer.sanity_checking:  # At step 0, where there is nothing to save.
            return
        if self._saved_step == trainer.global_step:
            self._save_later_states(trainer)
        if trainer.should_stop:  # Also where a callback ends the run on seeing the results.
            self._save(trainer, background=False)
        if not self._job.config.checkpoint.keeps_best:
            return
        self._strategy.finish_saving()
        if trainer.is_global_zero:  # This step's figure was not known when it was saved.
            self._job.run.prune(self._job.config)
        best = from_all(self._job.run.best_saved(self._job.config) if trainer.is_global_zero else None)[0]
        name, sign = best_figure(self._job.config)
        if sign * self._module.validation_results().get(name, math.nan) < (best[0] if best else math.inf):
            self._save(trainer, background=not trainer.should_stop)

    def on_exception(self, trainer: Trainer, module: object, exception: BaseException) -> None:
        if isinstance(exception, BadSamples):
            self._save(trainer, background=False)
            self._strategy.finish_saving()

    @staticmethod
    def _is_due(trainer: Trainer, every: int) -> bool:
        return trainer.should_stop or (every > 0 and trainer.global_step % every == 0)

    def _validation_is_due(self, trainer: Trainer) -> bool:
        return self._module.data.validates and self._is_due(trainer, self._job.config.train.val_every)

    def _stop_if_asked(self, trainer: Trainer) -> None:
        """A signal reaches the ranks at different moments, or only one of them, so they vote."""
        number = stop_request.number
        if self._job.layout.world > 1:
            vote = torch.tensor(number, device=trainer.strategy.root_device)
            dist.all_reduce(vote, dist.ReduceOp.MAX)
            number = int(vote)
        if number and not trainer.should_stop:  # After the last step, finishing is the way to stop.
            self._save(trainer, background=False)
            self._strategy.finish_saving()
            raise Stopped(number)

    def _save(self, trainer: Trainer, background: bool) -> None:
        if (step := trainer.global_step) != self._saved_step:
            options = {"background": background and self._job.config.checkpoint.async_save}
            trainer.save_checkpoint(self._job.run.checkpoint(step), weights_only=False, storage_options=options)
            self._saved_step, self._saved_states = step, self._strategy.states_of_callbacks()

    def _save_later_states(self, trainer: Trainer) -> None:
        """A callback such as EarlyStopping has just counted a validation that a resume will not repeat."""
        states = self._strategy.states_of_callbacks()
        if states != self._saved_states and trainer.is_global_zero:
            self._strategy.finish_saving()
            callback_states.write_later(self._job.run.checkpoint(self._saved_step), states)
