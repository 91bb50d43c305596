"""The output layer, and the head that it gives an objective, which never holds all the logits at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_tensor_model_parallel_region
from torch.utils.checkpoint import checkpoint

from vlmkit.base.hardware import LOSS_CHUNK_ROWS
from vlmkit.nn.fusion import compiled, is_fusing
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.gradient_buffers import gradient_buffer


@dataclass(frozen=True)
class Head:
    """The model's predictions for this context rank's supervised tokens, made a chunk of tokens at a time."""

    labels: torch.Tensor  # [tokens]
    hidden: torch.Tensor  # [tokens, hidden]
    weight: torch.Tensor  # This tensor rank's rows of the output layer.
    vocab: int  # Rows past it are padding.
    group: dist.ProcessGroup  # The tensor ranks.
    cap: float | None = None  # Logits are `cap * tanh(x / cap)`.
    # Where `cross_entropy` is the whole loss: what the step multiplies it by.
    known_scale: torch.Tensor | None = None

    def cross_entropy(self) -> torch.Tensor:
        """Return the sum over the tokens, by a fused path that computes no logit twice and gathers none."""
        return _CrossEntropy.apply(self.hidden, self.weight, self, torch.is_grad_enabled())

    def map_log_probs(self, function: Callable[..., torch.Tensor], *by_token: torch.Tensor) -> torch.Tensor:
        """Join `function(log_probs, *by_token)` of each chunk, whose `log_probs` is [tokens, vocabulary] in fp32.

        The backward pass calls it again, so that no chunk is kept.
        """

        def of_chunk(hidden: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
            return function(self.logits_of(hidden).log_softmax(dim=1), *rest)

        rows = _chunk_rows(self.hidden, self.vocab)
        chunks = zip(*(each.split(rows) for each in (self.hidden, *by_token)), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def logits_of(self, hidden: torch.Tensor) -> torch.Tensor:
        """For a chunk of rows, in fp32."""
        return _logits(hidden, self.weight, self.vocab, self.cap, self.group).float()

    def label_log_probs(self, temperature: float = 1.0) -> torch.Tensor:
        def of_chunk(log_probs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            tempered = log_probs if temperature == 1 else (log_probs / temperature).log_softmax(dim=1)
            return -F.nll_loss(tempered, labels, reduction="none")

        return self.map_log_probs(of_chunk, self.labels)


class OutputLayer(ColumnParallelLinear):
    def forward(
        self,
        hidden: torch.Tensor,
        labels: torch.Tensor | None,
        weight: torch.Tensor | None,
        vocab: int,
        cap: float | None = None,
    ) -> torch.Tensor | Head:
        """Return logits where there are no labels. `weight` is the embedding's, if that is tied and on this rank."""
        weight = self.weight if weight is None else weight
        if labels is None:
            return _logits(hidden, weight, vocab, cap, self.tp_group)
        return Head(labels, hidden, weight, vocab, self.tp_group, cap)


def _logits(
    hidden: torch.Tensor, weight: torch.Tensor, vocab: int, cap: float | None, group: dist.ProcessGroup
) -> torch.Tensor:
    return _capped(gather_from_tensor_model_parallel_region(hidden @ weight.T, group=group)[:, :vocab], cap)


def _capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * (logits / cap).tanh() if cap else logits


def _chunk_rows(hidden: torch.Tensor, columns: int) -> int:
    return max(LOSS_CHUNK_ROWS, accelerator_of(hidden.device).loss_chunk_entries // columns)


class _CrossEntropy(torch.autograd.Function):
    """Makes each chunk's gradients while its logits are at hand, so that none is computed twice, nor many stored."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, head: Head, training: bool) -> torch.Tensor:
        accelerator, ctx.buffer = accelerator_of(hidden.device), gradient_buffer(weight)
        hidden_gradient = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        weight_gradient, learns = None, training and ctx.needs_input_grad[1]
        total = torch.zeros((), device=hidden.device)
        own_rows, first = head.vocab - head.group.rank() * len(weight), head.group.rank() * len(weight)
        step = _chunk_rows(hidden, len(weight))
        for start in range(0, max(1, len(hidden)), step):
            chunk = slice(start, start + step)
            losses, gradient = (_fused_chunk_loss if is_fusing("loss") else _chunk_loss)(
                hidden[chunk] @ weight.T, head.labels[chunk, None] - first, own_rows, head.cap, head.group
            )
            total += losses.sum()
            if hidden_gradient is not None:
                hidden_gradient[chunk] = accelerator.long_product(gradient, weight)
            if learns and head.known_scale is not None and ctx.buffer is not None:
                accelerator.add_product(ctx.buffer, gradient.T, hidden[chunk].clone().mul_(head.known_scale.view(1)))
            elif weight_gradient is not None:
                weight_gradient.addmm_(gradient.T, hidden[chunk])
            elif learns:
                weight_gradient = gradient.T @ hidden[chunk]
            del gradient  # The next chunk needs the room.
        ctx.gradients = hidden_gradient, weight_gradient
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_hidden, of_weight = ctx.gradients
        del ctx.gradients  # They are scaled in place, so a second backward pass must fail.
        scale = scale.view(1)  # With no axis, CUDA would round it to the gradients' bf16 first.
        if of_weight is not None and ctx.buffer is not None:
            ctx.buffer.addcmul_(of_weight, scale)
            of_weight = None
        scaled = (None if each is None else each.mul_(scale) for each in (of_hidden, of_weight))
        return *scaled, None, None


def _chunk_loss(
    logits: torch.Tensor, labels: torch.Tensor, own_rows: int, cap: float | None, group: dist.ProcessGroup
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's loss, and the gradient, which overwrites `logits`. `labels` count from this rank's first."""
    scores, slope = logits.float(), None
    if cap:
        slope = scores.div_(cap).tanh_().square().neg_().add_(1)
        scores.mul_(cap)
    if own_rows < scores.shape[1]:
        scores[:, own_rows:].fill_(-torch.inf)
    is_local = (labels >= 0) & (labels < scores.shape[1])
    labels = labels * is_local
    top = scores.amax(dim=1, keepdim=True)
    _across(group, top, dist.ReduceOp.MAX)
    below_top = scores.sub_(top).gather(1, labels) * is_local
    below_top, normalizer = _across(group, torch.stack([below_top, scores.exp_().sum(dim=1, keepdim=True)]))
    scores.div_(normalizer).scatter_add_(1, labels, -is_local.float())
    return normalizer.log() - below_top, logits.copy_(scores if slope is None else scores.mul_(slope))


def _across(group: dist.ProcessGroup, values: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    if group.size() > 1:
        dist.all_reduce(values, operation, group=group)
    return values


def _fused_chunk_loss(
    logits: torch.Tensor, labels: torch.Tensor, own_rows: int, cap: float | None, group: dist.ProcessGroup
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same in two kernels, with the tensor ranks' exchange between them, and no logit stored in fp32."""
    own_top, normalizer, of_label = _row_sums(logits, labels, own_rows, cap)
    top = _across(group, own_top.clone(), dist.ReduceOp.MAX)
    of_label, normalizer = _across(group, torch.stack([of_label, normalizer * (own_top - top).exp()]))
    _overwrite_with_gradient(logits, labels, own_rows, cap, top, normalizer)
    return normalizer.log() - (of_label - top), logits


def _scores(logits: torch.Tensor, own_rows: int, cap: float | None) -> torch.Tensor:
    scores, columns = _capped(logits.float(), cap), torch.arange(logits.shape[1], device=logits.device)
    return scores.where(columns < own_rows, -torch.inf) if own_rows < logits.shape[1] else scores


@compiled
def _row_sums(logits: torch.Tensor, labels: torch.Tensor, own_rows: int, cap: float | None) -> tuple[torch.Tensor, ...]:
    scores, is_local = _scores(logits, own_rows, cap), (labels >= 0) & (labels < logits.shape[1])
    top, of_label = scores.amax(dim=1, keepdim=True), _capped(logits.gather(1, labels * is_local).float(), cap)
    return top, (scores - top).exp().sum(dim=1, keepdim=True), of_label * is_local


@compiled
def _overwrite_with_gradient(
    logits: torch.Tensor,
    labels: torch.Tensor,
    own_rows: int,
    cap: float | None,
    top: torch.Tensor,
    normalizer: torch.Tensor,
) -> None:
    is_label = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32) == labels.int()
    gradient = (_scores(logits, own_rows, cap) - top).exp() / normalizer - is_label.float()
    logits.copy_(gradient * (1 - (logits.float() / cap).tanh().square()) if cap else gradient)
