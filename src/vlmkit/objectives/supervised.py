"""Supervised tuning: the mean cross-entropy of a step's supervised tokens."""

from vlmkit.data.batch import PackedBatch
from vlmkit.engine.steps import Loss, Objective
from vlmkit.nn.loss import Head


class Supervised(Objective):
    def count(self, batch: PackedBatch) -> float:
        return len(batch.supervised)

    def score(self, head: Head, batch: PackedBatch) -> Loss:
        return Loss(head.cross_entropy())
