"""Our own backward passes and bf16 products, where torch's are slow on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vlmkit.parallel.gradient_buffers import gradient_buffer

_BLOCK = 128
WORTHWHILE_LENGTHS = range(2 * _BLOCK, 8 * _BLOCK)

aten = torch.ops.aten
_BLOCK_ENTRIES = 1 << 22  # Converted at a time, so that a vocabulary-sized matrix is never held twice.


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
        ctx.ids, ctx.buffer = ids, gradient_buffer(table)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        ctx.buffer.index_add_(0, ctx.ids.flatten(), gradient.flatten(0, -2).to(ctx.buffer.dtype))
        return None, None


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return left @ right in fp32, converting `right` along the axis on which its blocks are contiguous."""
    left = left.float()
    result = left.new_zeros(len(left), right.shape[1])
    if right.stride(0) == 1:
        step = max(1, _BLOCK_ENTRIES // max(1, len(right)))
        for block, out in zip(right.split(step, dim=1), result.split(step, dim=1), strict=True):
            out.copy_(left @ block.float())
    else:
        step = max(1, _BLOCK_ENTRIES // max(1, right.shape[1]))
        for columns, block in zip(left.split(step, dim=1), right.split(step), strict=True):
            result.addmm_(columns, block.float())
    return result


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    sizes = offsets.diff(prepend=offsets.new_zeros(1)).tolist()
    if right.ndim == 3:
        pairs = zip(left.split(sizes), right, strict=True)
        return torch.cat(
            [_product(rows, matrix) for rows, matrix in pairs if len(rows)] or [right.new_empty(0, right.shape[2])]
        )
    pairs = zip(left.split(sizes, dim=1), right.split(sizes), strict=True)
    return torch.stack([_product(columns, rows) for columns, rows in pairs])


class MultiplyInFp32(TorchDispatchMode):
    """Without bf16 instructions, torch's bf16 products run at a tenth to a hundredth of the fp32 rate.

    This converts below autograd, so only the bf16 tensors are saved for the backward pass.
    """

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Fused kernels hold no product. Without this, torch compiles nothing under a mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            not args
            or not isinstance(args[0], torch.Tensor)
            or args[0].dtype != torch.bfloat16
            or (kwargs and func in _PRODUCTS)
        ):
            return func(*args, **kwargs or {})
        if func is aten.mm.default:
            return _product(*args).bfloat16()
        if func is aten.addmm.default:
            return _product(*args[1:]).add_(args[0]).bfloat16()
        if func is aten.addmm_.default:
            return args[0].add_(_product(*args[1:]))
        if func is aten._grouped_mm.default:
            return _grouped_product(*args[:3]).bfloat16()
        if func not in _ATTENTION:
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs or {}))
        results = func(*args, **kwargs)
        # The forward pass also returns its log-sum-exp, which stays fp32.
        return tuple(result.bfloat16() if result.ndim == 4 else result for result in results)


_PRODUCTS = (aten.addmm.default, aten.addmm_.default)  # Their keywords scale the terms; no caller of ours does.
_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
