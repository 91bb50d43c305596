"""bf16 on a processor without bf16 instructions: store bf16, multiply in fp32.

There, torch's own bf16 products run at a tenth to a hundredth of the fp32 rate. The conversion happens below
autograd, so only the bf16 tensors are saved for the backward pass.
"""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_BLOCK_ENTRIES = 1 << 22  # Converted at a time, so that a vocabulary-sized matrix is never held twice.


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
    if left.ndim == 3:
        pairs = zip(left, right.split(sizes, dim=1), strict=True)
        return torch.cat([_product(matrix, columns) for matrix, columns in pairs], dim=1)
    pairs = zip(left.split(sizes, dim=1), right.split(sizes), strict=True)
    return torch.stack([_product(columns, rows) for columns, rows in pairs])


class MultiplyInFp32(TorchDispatchMode):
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
        results = func(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs or {})
        # The forward pass also returns its log-sum-exp, which stays fp32.
        return tuple(result.bfloat16() if result.ndim == 4 else result for result in results)


_PRODUCTS = (aten.addmm.default, aten.addmm_.default)  # Their keywords scale the terms; no caller of ours does.
_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)


def fast_products(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    native = device.type != "cpu" or dtype != torch.bfloat16 or torch.cpu._is_avx512_bf16_supported()
    return contextlib.nullcontext() if native else MultiplyInFp32()
