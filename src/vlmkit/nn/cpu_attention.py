"""Causal attention on the CPU, whose kernel works through blocks of 512 keys even where most are masked."""

from typing import Any

import torch

_BLOCK = 128
WORTHWHILE_LENGTHS = range(2 * _BLOCK, 8 * _BLOCK)

aten = torch.ops.aten


class BlockedCausalAttention(torch.autograd.Function):
    """The backward pass gives the kernel fewer keys at a time, with only the queries that see them."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Each is [samples, heads, length, size]."""
        output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        blocks = []
        for start in range(0, key.shape[2], _BLOCK):
            rest = [each[:, :, start:] for each in (gradient, query, output, log_sums)]
            block = [each[:, :, start : start + _BLOCK] for each in (key, value)]
            of_rest, *of_block = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *rest[:2], *block, *rest[2:], 0.0, True
            )
            if start == 0:
                of_query = of_rest
            else:
                of_query[:, :, start:] += of_rest
            blocks.append(of_block)
        return of_query, *(torch.cat(parts, dim=2) for parts in zip(*blocks, strict=True))
