"""The output layer, and the head that it gives an objective, which never holds all the logits at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_tensor_model_parallel_region
from torch.utils.checkpoint import checkpoint

from vlmkit.base.hardware import LOSS_CHUNK_ROWS
from vlmkit.nn.linear import product_buffer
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

    def cross_entropy(self) -> torch.Tensor:
        """Return the sum over the tokens, by a fused path that computes no logit twice and gathers none."""
        own_rows = self.vocab - self.group.rank() * len(self.weight)
        return _CrossEntropy.apply(self.hidden, self.weight, self.labels, own_rows, self.group, torch.is_grad_enabled())

    def map_log_probs(self, function: Callable[..., torch.Tensor], *by_token: torch.Tensor) -> torch.Tensor:
        """Join `function(log_probs, *by_token)` of each chunk, whose `log_probs` is [tokens, vocabulary] in fp32.

        The backward pass calls it again, so that no chunk is kept.
        """

        def of_chunk(hidden: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
            return function(_logits(hidden, self.weight, self.vocab, self.group).float().log_softmax(dim=1), *rest)

        rows = _chunk_rows(self.hidden, self.vocab)
        chunks = zip(*(each.split(rows) for each in (self.hidden, *by_token)), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


class OutputLayer(ColumnParallelLinear):
    def forward(
        self, hidden: torch.Tensor, labels: torch.Tensor | None, weight: torch.Tensor | None, vocab: int
    ) -> torch.Tensor | Head:
        """Return logits where there are no labels. `weight` is the embedding's, if that is tied and on this rank."""
        weight = self.weight if weight is None else weight
        if labels is None:
            return _logits(hidden, weight, vocab, self.tp_group)
        return Head(labels, hidden, weight, vocab, self.tp_group)


def _logits(hidden: torch.Tensor, weight: torch.Tensor, vocab: int, group: dist.ProcessGroup) -> torch.Tensor:
    return gather_from_tensor_model_parallel_region(hidden @ weight.T, group=group)[:, :vocab]


def _chunk_rows(hidden: torch.Tensor, columns: int) -> int:
    return max(LOSS_CHUNK_ROWS, accelerator_of(hidden.device).loss_chunk_entries // columns)


class _CrossEntropy(torch.autograd.Function):
    """Makes each chunk's gradients while its logits are at hand, so that none is computed twice, nor many stored."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        own_rows: int,
        group: dist.ProcessGroup,
        training: bool,
    ) -> torch.Tensor:
        hidden_gradient = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        weight_gradient, learns = None, training and ctx.needs_input_grad[1]
        # Few rows' gradients take less room than the weight's, and can then go straight into DDP's buffer.
        defers = learns and len(hidden) <= weight.shape[1] and product_buffer(weight) is not None
        ctx.buffer, ctx.deferred = gradient_buffer(weight), []
        total = torch.zeros((), device=hidden.device)
        step = _chunk_rows(hidden, len(weight))
        for start in range(0, max(1, len(hidden)), step):
            chunk = slice(start, start + step)
            losses, gradient = _chunk_loss((hidden[chunk] @ weight.T).float(), labels[chunk], own_rows, group)
            total += losses.sum()
            gradient = gradient.to(hidden.dtype)
            if hidden_gradient is not None:
                hidden_gradient[chunk] = accelerator_of(hidden.device).long_product(gradient, weight)
            if defers:
                ctx.deferred.append((gradient, hidden[chunk].detach()))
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
        while ctx.deferred:
            gradient, rows = ctx.deferred.pop()
            ctx.buffer.addmm_(gradient.T, rows * scale)
        if of_weight is not None and ctx.buffer is not None:
            ctx.buffer.addcmul_(of_weight, scale)
            of_weight = None
        scaled = (None if each is None else each.mul_(scale) for each in (of_hidden, of_weight))
        return *scaled, None, None, None, None


def _chunk_loss(
    logits: torch.Tensor, labels: torch.Tensor, own_rows: int, group: dist.ProcessGroup
) -> tuple[torch.Tensor, ...]:
    """Return each token's loss, and the gradient, which overwrites `logits`."""
    if own_rows < logits.shape[1]:
        logits[:, own_rows:].fill_(-torch.inf)
    local = labels.unsqueeze(1) - group.rank() * logits.shape[1]
    is_local = (local >= 0) & (local < logits.shape[1])
    local = local * is_local
    top = logits.amax(dim=1, keepdim=True)
    if group.size() > 1:
        dist.all_reduce(top, dist.ReduceOp.MAX, group=group)
    below_top = logits.sub_(top).gather(1, local) * is_local
    sums = torch.stack([below_top, logits.exp_().sum(dim=1, keepdim=True)])
    if group.size() > 1:
        dist.all_reduce(sums, group=group)
    below_top, normalizer = sums
    gradient = logits.div_(normalizer).scatter_add_(1, local, -is_local.float())
    return (normalizer.log() - below_top).squeeze(1), gradient
