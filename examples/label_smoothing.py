"""An objective of your own: cross-entropy with label smoothing. From the repository's root:

vlmkit train recipe=demo objective._target_=examples.label_smoothing.LabelSmoothing objective.smoothing=0.2
"""

from typing import TYPE_CHECKING

import torch

import vlmkit

if TYPE_CHECKING:
    from vlmkit.data.batch import PackedBatch
    from vlmkit.nn.loss import Head


class LabelSmoothing(vlmkit.Objective):
    def __init__(self, smoothing: float = 0.1) -> None:
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing is {smoothing}, and must be from 0 to 1")
        self.smoothing = smoothing

    def count(self, batch: "PackedBatch") -> float:
        return len(batch.labels)

    def score(self, head: "Head", batch: "PackedBatch") -> vlmkit.Loss:
        return vlmkit.Loss(head.map_log_probs(self.token_losses, head.labels).sum())

    def token_losses(self, log_probs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """`log_probs` is [a chunk of tokens, vocabulary]."""
        of_label = log_probs.gather(1, labels.unsqueeze(1)).squeeze(1)
        return -(1 - self.smoothing) * of_label - self.smoothing * log_probs.mean(dim=1)
