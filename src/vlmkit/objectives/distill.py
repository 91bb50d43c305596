"""Distillation: bring the model's distribution over each next token closer to a frozen teacher's."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from vlmkit.config.objectives import DistillKeys
from vlmkit.data.batch import PackedBatch
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.steps import Loss, StepFunctions
from vlmkit.nn.loss import Head
from vlmkit.objectives.post_training import PostTraining, Step, with_targets
from vlmkit.objectives.rollouts import Rollouts
from vlmkit.objectives.second_model import second_engine
from vlmkit.parallel.groups import Grid
from vlmkit.scoring.sheet import Mark


class Distill(PostTraining[DistillKeys]):
    """A step keeps the teacher's last hidden states, from which its logits are made a chunk at a time."""

    def start(self, data: ChatData, grid: Grid, functions: StepFunctions) -> None:
        super().start(data, grid, functions)
        self._teacher = second_engine(data, grid, functions)

    def micro_batches(self, step: Step) -> Sequence[PackedBatch]:
        keys, seed = self.keys, self.data.job.config.train.seed
        self._marked: list[torch.Tensor] = []

        def answers(number: int) -> int:
            return int(np.random.default_rng([seed, step.number, number, 1]).random() < keys.on_policy)

        if keys.on_policy:
            rollouts = Rollouts(step, self.data, keys.max_completion_length, keys.temperature, answers)
            batches, for_teacher = rollouts.micro_batches(), rollouts.micro_batches(with_pixels=True)
            self._numbers = [group.number for group in rollouts.groups]
        else:
            step.samples.keep_images()
            batches = for_teacher = step.samples.outlines
            self._numbers = step.samples.own_numbers
        self._tokens = [count for batch in batches for count in batch.answers]
        return with_targets(batches, self._teacher.read(for_teacher, self._hidden_states))

    def _hidden_states(self, head: Head, batch: PackedBatch) -> torch.Tensor:
        self._teachers_head = replace(head, hidden=head.hidden.new_empty(0))
        return head.hidden.cpu()

    def count(self, batch: PackedBatch) -> float:
        return len(batch.supervised)

    def score(self, head: Head, batch: PackedBatch) -> Loss:
        assert batch.targets is not None
        losses = head.map_log_probs(self._divergence, batch.targets)
        self._marked.append(self.answer_sums(losses.detach(), batch).unsqueeze(1))
        return Loss(losses.sum())

    def _divergence(self, log_probs: torch.Tensor, teachers_hidden: torch.Tensor) -> torch.Tensor:
        logits, beta = self._teachers_head.logits_of(teachers_hidden), self.keys.beta
        shared = min(log_probs.shape[1], logits.shape[1])  # Either may have more padding.
        theirs, ours = (logits[:, :shared] / self.keys.temperature).log_softmax(dim=1), log_probs
        if shared < ours.shape[1] or self.keys.temperature != 1:
            ours = (ours[:, :shared] / self.keys.temperature).log_softmax(dim=1)
        if beta in (0, 1):
            return _kl(ours, theirs) if beta else _kl(theirs, ours)
        mixture = torch.logaddexp(ours + math.log1p(-beta), theirs + math.log(beta))
        return beta * _kl(theirs, mixture) + (1 - beta) * _kl(ours, mixture)

    def marks(self) -> list[Mark]:
        rows = zip(self.gathered(self._numbers, self._marked), self._tokens, strict=False)
        return [Mark(number, {"loss": total / tokens}, tokens) for (number, (total,)), tokens in rows]


def _kl(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Of log-probabilities."""
    return (one.exp() * (one - other)).sum(dim=1)
