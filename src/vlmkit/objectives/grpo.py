"""Group relative policy optimization: raise those of the model's answers to a prompt that earn more than the rest."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vlmkit.base.errors import BadSamples
from vlmkit.config.objectives import GrpoKeys
from vlmkit.data.batch import PackedBatch
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.ranks import from_all
from vlmkit.engine.steps import Loss, StepFunctions
from vlmkit.inference.answers import answered, thumbnails
from vlmkit.nn.lora import adapters_off
from vlmkit.nn.loss import Head
from vlmkit.objectives.post_training import PostTraining, Step, with_targets
from vlmkit.objectives.rollouts import Group, Rollouts
from vlmkit.objectives.second_model import second_engine
from vlmkit.parallel.groups import Grid
from vlmkit.parallel.sequence import own_shard
from vlmkit.scoring.rewards import GroupRewards, RewardFault, Rewards
from vlmkit.scoring.sheet import Mark

_GROUPS_SHOWN = 4


class Grpo(PostTraining[GrpoKeys]):
    def __init__(self, keys: GrpoKeys) -> None:
        super().__init__(keys)
        self._rewards = Rewards(keys.rewards, keys.reward_weights)

    def start(self, data: ChatData, grid: Grid, functions: StepFunctions) -> None:
        super().start(data, grid, functions)
        self._reference = second_engine(data, grid, functions) if data.job.second else None
        self._judges = grid.stage == 0 and own_shard(grid).start == 0  # A reward may be slow, or differ each time.

    def micro_batches(self, step: Step) -> Sequence[PackedBatch]:
        keys = self.keys
        rollouts = Rollouts(
            step, self.data, keys.max_completion_length, keys.temperature, lambda _: keys.num_generations
        )
        self._groups, batches = rollouts.groups, rollouts.micro_batches()
        self._earned = self._judged(step)
        lengths = np.array([count for batch in batches for count in batch.answers], int)
        advantages = np.array([each for group in self._earned for each in group.advantages()])
        weights = 1 / lengths if keys.loss_type == "grpo" else np.ones(len(lengths))
        by_token = torch.from_numpy(np.repeat(np.stack([advantages, weights], axis=1), lengths, axis=0))
        pieces = by_token.split([len(batch.supervised) for batch in batches])
        targets = [own[self.own_part(batch)] for own, batch in zip(pieces, batches, strict=True)]
        if keys.beta:
            engine = self._reference or step.engine
            with contextlib.nullcontext() if self._reference else adapters_off(engine.chunks):
                seen = rollouts.micro_batches(with_pixels=bool(self._reference))
                references = engine.read(seen, lambda head, _: head.label_log_probs(keys.temperature).cpu())
            targets = [torch.column_stack(pair) for pair in zip(targets, references, strict=False)]
        return with_targets(batches, targets)

    def count(self, batch: PackedBatch) -> float:
        if self.keys.loss_type == "dapo":
            return len(batch.supervised)
        return len(batch.answers) * (self.keys.max_completion_length if self.keys.loss_type == "dr_grpo" else 1)

    def score(self, head: Head, batch: PackedBatch) -> Loss:
        assert batch.targets is not None
        advantages, weights, *reference = batch.targets.unbind(1)
        log_probs = head.label_log_probs(self.keys.temperature)
        # Answers serve one update, so this is 1 and is never clipped. Its gradient is that of the log-probability.
        ratio, losses = (log_probs - log_probs.detach()).exp(), -advantages
        if reference:
            gap = reference[0] - log_probs
            losses = losses + self.keys.beta * (gap.expm1() - gap)
        return Loss((ratio * losses * weights).sum().float())

    def _judged(self, step: Step) -> list[GroupRewards]:
        own: list[GroupRewards] | RewardFault | None = None
        if self._judges:
            encoder, names = self.data.encoder, step.samples.corpus.columns
            self._answers = [
                answered(
                    encoder,
                    group.sample,
                    [(encoder.text_of(each.tokens), not each.ended) for each in group.completions],
                )
                for group in self._groups
            ]
            try:
                own = self._rewards.of(self._answers, [group.answers for group in self._groups], names)
            except RewardFault as fault:
                own = fault
        place = self.grid.decoder.dp.rank()
        shares = from_all((place, own)) if self.grid.layout.world > 1 else [(place, own)]
        if faults := [share for _, share in shares if isinstance(share, RewardFault)]:
            raise BadSamples(str(faults[0]))
        return next(share for rank, share in shares if rank == place and isinstance(share, list))

    def marks(self) -> list[Mark]:
        pairs = zip(self._groups, self._earned, strict=True) if self._judges else ()
        return [Mark(group.number, earned.figures() | _lengths(group)) for group, earned in pairs]

    def examples(self) -> list[dict[str, Any]]:
        """Groups that taught something come first."""
        groups = sorted(zip(self._groups, self._answers, self._earned, strict=True), key=lambda each: each[2].are_equal)
        return [
            {key: getattr(answers[0], key) for key in ("source", "prompt", "expected")}
            | {"images": thumbnails(group.sample)}
            | {"answers": [each.completion + " [...]" * each.cut for each in answers]}
            | {"rewards": [None if np.isnan(each) else each for each in earned.totals.tolist()]}
            for group, answers, earned in groups[:_GROUPS_SHOWN]
        ]


def _lengths(group: Group) -> dict[str, float]:
    cut = [not each.ended for each in group.completions]
    return {"completion_length": float(np.mean(list(map(len, group.answers)))), "cut_share": float(np.mean(cut))}
