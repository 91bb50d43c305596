"""Our own backward passes, where torch's are slow on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F

_BLOCK = 128
WORTHWHILE_LENGTHS = range(2 * _BLOCK, 8 * _BLOCK)

aten = torch.ops.aten


class BlockedCausalAttention(torch.autograd.Function):
    """The kernel takes 512 keys at a time, masked or not. We give it fewer, with only the queries that see them."""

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


class FusedRMSNorm(torch.autograd.Function):
    """torch has no fused one for the CPU, but a layer norm's backward kernel does nearly all of ours."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
        lengths = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = lengths.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale if weight is None else hidden * scale * weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        width, gradient = hidden.shape[-1], gradient.float().contiguous()
        gains = scale.new_ones(width) if weight is None else weight.float()
        wanted = [True, ctx.needs_input_grad[1], False]
        of_hidden, of_weight, _ = aten.native_layer_norm_backward(
            gradient, hidden.float(), [width], torch.zeros_like(scale), scale.contiguous(), gains, None, wanted
        )
        # A layer norm also takes out the mean, which ours leaves in.
        return of_hidden.add_((gradient @ gains).unsqueeze(-1) * scale / width), of_weight, None


class LookupIntoBuffer(torch.autograd.Function):
    """An embedding whose gradient touches only the rows that were used. CUDA would add them in any order."""

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        ctx.ids, ctx.buffer = ids, vars(table)["main_grad"]
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        ctx.buffer.index_add_(0, ctx.ids.flatten(), gradient.flatten(0, -2).to(ctx.buffer.dtype))
        return None, None
