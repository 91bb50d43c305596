"""Direct preference optimization: raise a chosen answer above a rejected one, each measured against a reference."""

import gc
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from vlmkit.base.process import changed
from vlmkit.config.objectives import DpoKeys
from vlmkit.data.batch import PackedBatch
from vlmkit.data.conversation import SampleError
from vlmkit.data.loader import StepBatch
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.feature_cache import use_feature_cache
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import Loss, StepFunctions
from vlmkit.job.second_model import is_own_reference
from vlmkit.nn.lora import adapters_off
from vlmkit.nn.loss import Head
from vlmkit.objectives.post_training import PostTraining, Step, with_targets
from vlmkit.objectives.reference import reference_tables
from vlmkit.objectives.second_model import second_engine
from vlmkit.parallel.groups import Grid
from vlmkit.scoring.sheet import Mark

_FIGURES = ("loss", "ranked_rightly", "reward_accuracy", "reward_margin")
_NO_REFERENCE = SampleError("could not be loaded when the reference was taken; the same command again tries it anew")


class Dpo(PostTraining[DpoKeys]):
    def start(self, data: ChatData, grid: Grid, functions: StepFunctions) -> None:
        super().start(data, grid, functions)

        def load() -> Engine:
            if self.keys.reference:
                return second_engine(data, grid, functions)
            engine = Engine(data.job, grid, starting_weights(data.job), functions)
            use_feature_cache(data, engine)
            return engine

        def read(engine: Engine, step: StepBatch) -> list[tuple[int, list[float]]]:
            return self.gathered(step.own_numbers, engine.read(step.outlines, self._log_probs))

        self._tables = None
        if functions.model_transform or not is_own_reference(data.job):
            with changed(data.__dict__, {"feature_store": data.feature_store}):  # It holds the reference's tower.
                self._tables = reference_tables(data, load, read)
            gc.collect()  # The model that trains needs the reference's room.

    def micro_batches(self, step: Step) -> Sequence[PackedBatch]:
        self._numbers, self._marked = step.samples.own_numbers, list[torch.Tensor]()
        if self._tables is None:
            batches = step.engine.for_several_passes(step.samples)
            with adapters_off(step.engine.chunks):
                references = step.engine.read(batches, self._log_probs)
        else:
            batches, known = step.samples.outlines, self._tables[step.samples.corpus][self._numbers]
            for number in np.compress(np.isnan(known[:, 0]), self._numbers).tolist():
                step.samples.fail(number, _NO_REFERENCE)
            references = list(torch.from_numpy(known).split([batch.sample_count for batch in batches]))
        counts = [sum(batch.sample_count for batch in batches), sum(sum(batch.answers[::2]) for batch in batches)]
        totals = torch.tensor(counts, dtype=torch.float64).to(self.grid.device, non_blocking=True)
        dist.all_reduce(totals, group=self.grid.decoder.dp)
        self._pairs_per_token = totals[0] / totals[1].clamp(min=1)  # The `sft` loss is a mean over the step's tokens.
        return with_targets(batches, references)

    def count(self, batch: PackedBatch) -> float:
        return batch.sample_count

    def score(self, head: Head, batch: PackedBatch) -> Loss:
        assert batch.targets is not None
        log_probs, beta = self._log_probs(head, batch), self.keys.beta
        ratios = log_probs - batch.targets
        lengths = torch.tensor(batch.answers, device="cpu").to(ratios.device, non_blocking=True).view(-1, 2)
        margin = beta * _lead(ratios)
        terms = {
            "sigmoid": lambda: -F.logsigmoid(margin),
            "hinge": lambda: F.relu(1 - margin),
            "ipo": lambda: (_lead(ratios / lengths) - 1 / (2 * beta)).square(),
            "bco_pair": lambda: -F.logsigmoid(beta * ratios[:, 0]) - F.logsigmoid(-beta * ratios[:, 1]),
            "sft": lambda: -log_probs[:, 0] * self._pairs_per_token,
        }
        weights = self.keys.loss_weights or [1.0] * len(self.keys.loss_type)
        losses = torch.stack(
            [weight * terms[name]() for name, weight in zip(self.keys.loss_type, weights, strict=True)]
        ).sum(0)
        self._marked.append(torch.stack([losses, _lead(log_probs) > 0, margin > 0, margin], dim=1).detach())
        return Loss(losses.sum().float() / self.grid.layout.cp)

    def marks(self) -> list[Mark]:
        rows = self.gathered(self._numbers, self._marked)
        return [Mark(number, dict(zip(_FIGURES, row, strict=True))) for number, row in rows]

    def _log_probs(self, head: Head, batch: PackedBatch) -> torch.Tensor:
        """Return [pairs, 2]: of the chosen answer, and of the rejected one."""
        return self.answer_sums(head.label_log_probs(), batch).view(-1, 2)


def _lead(by_side: torch.Tensor) -> torch.Tensor:
    return by_side[:, 0] - by_side[:, 1]
