"""What the built-in objectives share. Each runs a model over a step's samples before it can score them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vlmkit.config.objectives import PostTrainingKeys
from vlmkit.data.batch import PackedBatch
from vlmkit.data.loader import StepBatch
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.ranks import from_all
from vlmkit.engine.starting_weights import Fill
from vlmkit.engine.steps import Objective, StepFunctions, build_objective
from vlmkit.parallel.groups import Grid
from vlmkit.parallel.sequence import context_shards, own_shard
from vlmkit.scoring.sheet import Mark


class Step(NamedTuple):
    engine: Engine
    samples: StepBatch
    number: int  # 0 in a validation.


class PostTraining[Keys: PostTrainingKeys](Objective):
    """All ranks call each method together."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys

    def start(self, data: ChatData, grid: Grid, functions: StepFunctions) -> None:
        """The model that trains is not built yet, so there is room for another."""
        self.data, self.grid = data, grid

    @abstractmethod
    def micro_batches(self, step: Step) -> Sequence[PackedBatch]:
        """Return this rank's, with their `targets` on the last stage."""

    @abstractmethod
    def marks(self) -> list[Mark]:
        """Those of the last step's samples, from one of the ranks that have each."""

    def examples(self) -> list[dict[str, Any]]:
        """Of the last step, for the report."""
        return []

    def own_part(self, batch: PackedBatch) -> slice:
        """Of the batch's supervised tokens, those that this rank's head has."""
        return batch.supervised.span(context_shards(self.grid))

    def answer_sums(self, by_token: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """Add up the head's values for each answer, in fp64. Each context rank gets them all, and its own gradient."""
        owners = np.repeat(np.arange(len(batch.answers)), batch.answers)[self.own_part(batch)]
        own = by_token.new_zeros(len(batch.answers), dtype=torch.float64)
        own = own.index_add(0, torch.from_numpy(owners).to(own.device, non_blocking=True), by_token.double())
        if (group := self.grid.decoder.cp).size() == 1:
            return own
        torch.distributed.all_reduce(whole := own.detach().clone(), group=group)
        return whole + group.size() * (own - own.detach())

    def gathered(self, numbers: Sequence[int], by_batch: Sequence[torch.Tensor]) -> list[tuple[int, list[float]]]:
        """Pair samples with the rows that the last stage has for them, on one of its ranks that share a row."""
        if not by_batch or own_shard(self.grid).start:
            return []
        return list(zip(numbers, torch.cat(list(by_batch)).tolist(), strict=True))


def with_targets(batches: Sequence[PackedBatch], targets: Sequence[torch.Tensor]) -> list[PackedBatch]:
    """Stages before the last have none."""
    if not targets:
        return list(batches)
    return [replace(batch, targets=own) for batch, own in zip(batches, targets, strict=True)]


def open_engine(data: ChatData, grid: Grid, fill: Fill | None, functions: StepFunctions) -> Engine:
    if isinstance(objective := build_objective(data.job.config), PostTraining):
        objective.start(data, grid, functions)
    engine = Engine(data.job, grid, fill, functions)
    engine.objective = objective
    return engine


def micro_batches(engine: Engine, samples: StepBatch, number: int) -> Sequence[PackedBatch]:
    engine.images.spared.clear()
    if not isinstance(engine.objective, PostTraining):
        return samples.outlines
    with engine.whole_parameters():
        return engine.objective.micro_batches(Step(engine, samples, number))


def step_marks(engine: Engine) -> list[Mark]:
    """Those of all ranks, for the samples that the engine has just been over."""
    if not isinstance(engine.objective, PostTraining):
        return []
    own = engine.objective.marks()
    return [mark for share in (from_all(own) if engine.grid.layout.world > 1 else [own]) for mark in share]
