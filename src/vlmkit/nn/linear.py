"""Matrix products that keep little for the backward pass, and add weight gradients straight into DDP's buffers."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)

from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.gradient_buffers import gradient_buffer
from vlmkit.weights.four_bit import FourBitWeight, four_bit_of

Remake = Callable[[], torch.Tensor]


def remade_by(output: torch.Tensor, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    """Mark an output that is cheap to compute again from inputs that are kept anyway. `linear` then keeps no copy."""
    if output.requires_grad:
        kept = [each.detach() for each in inputs]
        vars(output).update(remake=lambda: function(*kept), remade_version=output._version)
    return output


def _remake_of(tensor: torch.Tensor) -> Remake | None:
    whole = tensor if tensor._base is None else tensor._base
    is_same = whole is tensor or (whole.numel() == tensor.numel() and whole.is_contiguous() and tensor.is_contiguous())
    return vars(whole)["remake"] if is_same and vars(whole).get("remade_version") == whole._version else None


def remaking(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Within this, Megatron's own functions keep no copy of a marked tensor either."""
    if not (remake := _remake_of(tensor)):
        return contextlib.nullcontext()
    address, shape = tensor.data_ptr(), tensor.shape  # The hooks outlive it, and must not hold it.

    def pack(saved: torch.Tensor) -> Remake:
        if saved.data_ptr() == address and saved.shape == shape:
            return lambda: remake().detach().view(shape)
        return saved.detach().detach

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, ends: torch.Tensor | None = None
) -> torch.Tensor:
    """With `ends`, `weight` is a stack of matrices, and each takes its own stretch of the rows."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if four_bit := four_bit_of(weight):
        rows = _FourBitProduct.apply(rows, four_bit, bias, ends)
    else:
        rows = _Product.apply(rows, weight, bias, ends, _remake_of(inputs))
    return rows if inputs.ndim == 2 else rows.view(*inputs.shape[:-1], rows.shape[1])


def _times(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    return rows @ matrices if ends is None else accelerator_of(rows.device).grouped_product(rows, matrices, ends)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: Any, ends: torch.Tensor | None, remake: Remake | None
    ) -> torch.Tensor:
        ctx.save_for_backward(weight, rows if ctx.needs_input_grad[1] and not remake else None)
        ctx.ends, ctx.remake, ctx.buffer = ends, ctx.needs_input_grad[1] and remake, gradient_buffer(weight)
        return _times(rows, weight.mT, ends) if bias is None else torch.addmm(bias, rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weight, rows), gradient = ctx.saved_tensors, gradient.contiguous()
        of_rows, of_weight, of_bias = ctx.needs_input_grad[:3]
        weight_gradient = None
        if of_weight:
            rows = ctx.remake().reshape(-1, weight.shape[-1]) if rows is None else rows
            weight_gradient = _weight_gradient(gradient, rows, ctx.ends, ctx.buffer)
        rows = ctx.remake = None  # The graph outlives this pass, and the next product needs the room.
        rows_gradient = _times(gradient, weight, ctx.ends) if of_rows else None
        return rows_gradient, weight_gradient, gradient.sum(0) if of_bias else None, None, None


class _FourBitProduct(torch.autograd.Function):
    """Each pass makes the weight anew, so only one at a time exists in full."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: FourBitWeight, bias: Any, ends: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.weight, ctx.ends = weight, ends
        return _times(rows, weight.dense().mT, ends) if bias is None else torch.addmm(bias, rows, weight.dense().T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_rows = _times(gradient.contiguous(), ctx.weight.dense(), ctx.ends) if ctx.needs_input_grad[0] else None
        return of_rows, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


def _weight_gradient(
    gradient: torch.Tensor, rows: torch.Tensor, ends: torch.Tensor | None, buffer: torch.Tensor | None
) -> torch.Tensor | None:
    """Return None where it went into the buffer."""
    if ends is not None:
        return accelerator_of(rows.device).grouped_gradient(gradient, rows, ends, buffer)
    if buffer is None:
        return gradient.T @ rows
    accelerator_of(rows.device).add_product(buffer, gradient.T, rows)
    return None


class PlainLinear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.weight, self.bias) if four_bit_of(self.weight) else super().forward(inputs)


class ColumnLinear(ColumnParallelLinear):
    """Over several ranks it is Megatron's, which hides its exchanges behind the products."""

    def forward(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.tp_group.size() > 1 and not four_bit_of(self.weight):
            with remaking(inputs):
                return super().forward(inputs)
        if self.tp_group.size() > 1:
            spread = (
                gather_from_sequence_parallel_region if self.sequence_parallel else copy_to_tensor_model_parallel_region
            )
            inputs = spread(inputs, group=self.tp_group)
        return linear(inputs, self.weight, self.bias), None


class RowLinear(RowParallelLinear):
    def forward(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.tp_group.size() > 1:
            return super().forward(inputs)
        return linear(inputs, self.weight, self.bias), None

    def _forward_impl(self, input: torch.Tensor, weight: torch.Tensor, **_: Any) -> torch.Tensor:
        return linear(input, weight)
