"""The Lightning module."""

import contextlib
import itertools
import time
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from megatron.core import parallel_state, tensor_parallel

from vlmkit.data.loader import StepBatch
from vlmkit.engine.engine import Engine, Totals
from vlmkit.engine.feature_cache import use_feature_cache
from vlmkit.engine.optimizer import ShardedAdamW, rate_factor
from vlmkit.engine.starting_weights import Fill
from vlmkit.engine.steps import Objective, StepFunctions
from vlmkit.engine.throughput import Throughput
from vlmkit.inference.answers import Examiner
from vlmkit.inference.journal import Journal
from vlmkit.inference.validation import Validation
from vlmkit.job.job import Job
from vlmkit.objectives.post_training import micro_batches, open_engine, step_marks
from vlmkit.parallel.groups import Grid
from vlmkit.scoring.sheet import mean_figures
from vlmkit.training.data_module import ChatDataModule


class VisionLanguageModule(LightningModule):
    grid: Grid  # From the strategy.
    engine: Engine
    optimizer: ShardedAdamW
    fuses = False
    validation: Validation  # The latest, or the one under way.
    journal: Journal | None = None

    def __init__(self, job: Job, data: ChatDataModule, fill: Fill | None, functions: StepFunctions) -> None:
        super().__init__()
        self.automatic_optimization = False  # Megatron's schedule runs the backward passes.
        self.job, self.data, self.fill, self.functions = job, data, fill, functions
        data.needs_all_pixels = functions.may_read_pixels
        self._validating = contextlib.ExitStack()
        self._step_began = 0.0
        self.metrics: dict[str, float] = {}  # The last step's line of metrics.jsonl.

    def configure_model(self) -> None:
        self.to(self.grid.device)  # It is still empty. This is where Lightning makes what a callback logs.
        self.engine = open_engine(self.data, self.grid, self.fill, self.functions)
        self.engine.fuses = self.fuses
        for number, chunk in enumerate(self.engine.chunks):
            self.add_module(f"chunk_{number}", chunk)
        use_feature_cache(self.data, self.engine)
        if self.data.val_corpus:
            self._examiner = Examiner(self.engine, self.data, self.data.val_corpus)

    @property
    def steps_trained(self) -> int:
        """Also where a finished run is validated with no training loop."""
        return self.global_step or self.data.steps_taken

    def rate_factor(self, step: int) -> float:
        return rate_factor(self.job.config.optim, step, self.data.total_steps)

    def sources_of_bad_loss(self, batch: StepBatch) -> list[str]:
        """Return this rank's samples whose micro-batch had a loss that is not finite."""
        if type(self.engine.objective).prepare is not Objective.prepare:  # Its micro-batches may hold any of them.
            return []
        sources = iter(batch.sources)
        groups = [list(itertools.islice(sources, each.sample_count)) for each in self.engine.batches]
        losses = zip(groups, self.engine.losses, strict=False)  # Stages before the last have none.
        return [name for group, loss in losses if not loss.total.isfinite() for name in group]

    def _seed_step(self, step: int) -> None:
        """Random numbers depend on the step and the rank's place alone, so a resume has no state to restore."""
        place = [self.job.config.train.seed, step, self.grid.stage, parallel_state.get_data_parallel_rank(True)]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        seed_everything(seed, verbose=False)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def configure_optimizers(self) -> ShardedAdamW:
        self.optimizer = self.engine.prepare_training()
        return self.optimizer

    def on_train_start(self) -> None:
        self._throughput = Throughput(self.job, self.grid)
        self.restart_clock()

    def restart_clock(self) -> None:
        """A step's time runs from the end of the last, so it counts waiting for data but not validating or saving."""
        self._step_began = time.perf_counter()

    def training_step(self, batch: StepBatch, batch_idx: int) -> dict[str, Any]:
        step = self.global_step + 1

        def accumulate() -> Totals:
            self.optimizer.zero_grad()
            self._seed_step(step)
            return self.engine.accumulate_gradients(micro_batches(self.engine, batch, step))

        totals, skipped = self.data.without_failures(batch, accumulate, training=True)
        updates, self.optimizer.loss = self.optimizer.updates, totals.loss
        cast(Any, self.optimizers()).step()  # Through Lightning's wrapper, which counts the step.
        self.data.cursor, self.data.steps_taken = batch.cursor, step
        self.trainer.should_stop |= step == self.data.total_steps  # Which makes Lightning validate once more.

        self.metrics = self._step_metrics(totals, skipped, is_applied=self.optimizer.updates > updates)
        self._log_figures({"skipped_samples": 0.0, "skipped_update": 0.0} | self.metrics)  # Or old ones would stay.
        return {"metrics": self.metrics}

    def _step_metrics(self, totals: Totals, skipped: int, is_applied: bool) -> dict[str, float]:
        seconds = time.perf_counter() - self._step_began
        self.restart_clock()
        metrics = {
            "step": self.global_step,
            "loss": totals.loss,
            "grad_norm": self.optimizer.grad_norm,
            "lr": self.job.config.optim.lr * self.rate_factor(self.global_step),
            "samples": totals.samples,
            "tokens": totals.tokens,
            "supervised_tokens": totals.supervised_tokens,
            "step_seconds": seconds,
            "tokens_per_second": totals.tokens / seconds,
        }
        metrics |= mean_figures(step_marks(self.engine))
        if layers := self.job.architecture.decoder.expert_layers:
            metrics["aux_loss"] = totals.router_loss / len(layers)
        if skipped:
            metrics["skipped_samples"] = skipped
        if not is_applied:
            metrics["skipped_update"] = True
        if loads := self.engine.expert_tokens.values():
            metrics["expert_load"] = sum(max(each) * len(each) / max(1, sum(each)) for each in loads) / len(loads)
        return metrics | self._throughput.of_step(self.engine.batches, seconds, self.engine.images.spared)

    def _log_figures(self, figures: dict[str, float]) -> None:
        """Fill `trainer.callback_metrics`. The figures are on the host, and already summed over the ranks."""
        for name, value in figures.items():
            exact = torch.tensor(value, dtype=torch.float64, device="cpu")
            # Together, the last two mean that there is nothing to reduce, and nothing to warn of.
            self.log(name, exact, logger=False, batch_size=1, sync_dist=True, rank_zero_only=True)

    def on_validation_start(self) -> None:
        self.validation = Validation(self.job, self._examiner, self.steps_trained, self.journal)
        self._seed_step(0)
        self._validating.enter_context(self.engine.whole_parameters())

    def validation_step(self, batch: StepBatch, batch_idx: int) -> None:
        by_sample: list[torch.Tensor] = []

        def evaluate() -> Totals:
            by_sample.clear()
            return self.engine.evaluate(micro_batches(self.engine, batch, 0), by_sample)

        totals, skipped = self.data.without_failures(batch, evaluate, training=False)
        # Each tensor rank has the same.
        losses = by_sample if self.grid.decoder.tp.rank() == 0 else []
        self.validation.add(totals, skipped, batch.own_numbers, losses, step_marks(self.engine))

    def on_validation_epoch_end(self) -> None:
        self._log_figures({"val_skipped_samples": 0.0} | self.validation_metrics())

    def on_validation_end(self) -> None:
        self._validating.close()
        self.data.val_workers.close()
        self.restart_clock()

    def validation_metrics(self) -> dict[str, float]:
        return {f"val_{name}": value for name, value in self.validation_results().items()}

    def validation_results(self) -> dict[str, float]:
        return self.validation.results


class Answering(Callback):
    """Ends a validation before other callbacks look at its results."""

    def __init__(self, module: VisionLanguageModule) -> None:
        self._module = module

    def on_validation_epoch_end(self, trainer: Trainer, *_: object) -> None:
        for _round in self._module.validation.answer():
            for callback in cast(Any, trainer).callbacks:
                if hasattr(callback, "on_answers"):  # So that progress shows, and a signal need not wait for them all.
                    callback.on_answers(trainer)
        self._module.validation.finish()


class Schedule(Callback):
    """Sets the coming step's rates and number before other callbacks look at them."""

    def __init__(self, module: VisionLanguageModule) -> None:
        self._module = module

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self.on_train_batch_start(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        step = trainer.global_step + 1
        self._module.optimizer.scale_rates(self._module.rate_factor(step))
        # Loggers file callbacks' figures under this count. Lightning's starts at 0, and metrics.jsonl's at 1.
        trainer.fit_loop.epoch_loop._batches_that_stepped = step
