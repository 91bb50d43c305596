"""Copy rows to several places, and add them up again. torch's own sums would be bf16 atomics, in any order."""

from typing import Any

import torch

from vlmkit.parallel.accelerator import accelerator_of


def copied_rows(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Return `source[index]`."""
    return _Copy.apply(source, index)


def summed_rows(rows: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` rows, each the sum of those that `index` sends to it."""
    return _Sum.apply(rows, index, count)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(index)
        ctx.count = len(source)
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return summed_rows(gradient, ctx.saved_tensors[0], ctx.count), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
        ctx.save_for_backward(index)
        return accelerator_of(rows.device).sum_rows(rows.flatten(1), index, count).view(count, *rows.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return copied_rows(gradient, ctx.saved_tensors[0]), None, None
