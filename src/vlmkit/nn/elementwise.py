"""Norms and activations, of which only the input is kept for the backward pass.

Each has a formula to compile, and a form that does best without a compiler.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from vlmkit.nn.fusion import fused, is_fusing
from vlmkit.nn.linear import remade_by
from vlmkit.nn.rotary import Rotation, rotated
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.groups import tag

Activation = Callable[[torch.Tensor], torch.Tensor]
_GELU_CUBIC, _GELU_GAIN = 0.044715, math.sqrt(8 / math.pi)


def torch_norm(config: TransformerConfig, hidden_size: int, eps: float) -> torch.nn.Module:
    rms = ZeroCenteredRMSNorm if config.layernorm_zero_centered_gamma else RMSNorm
    kind = rms if config.normalization == "RMSNorm" else LayerNorm
    norm = kind(hidden_size, eps=eps, dtype=config.params_dtype)
    for parameter in norm.parameters():
        tag(parameter, sequence_parallel=config.sequence_parallel)
    return norm


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return remade_by(super().forward(hidden), super().forward, hidden)


class RMSNorm(torch.nn.RMSNorm):
    returns_residual = False  # Beside its output, as Megatron's layer allows. One kernel then adds both gradients.

    def gains(self) -> torch.Tensor:
        return self.weight

    def forward(self, hidden: torch.Tensor, rotation: Rotation | None = None) -> Any:
        """With a rotation, `hidden` is [tokens, groups, heads of a group, head size], and one kernel does both."""
        if rotation:
            return _normed_heads(hidden, self.gains(), self.eps, rotation.cos, rotation.sin, rotation.adjacent_pairs)
        if self.returns_residual and is_fusing("norm") and hidden.requires_grad:
            normed, residual = _rms_norm_and_input(hidden, self.gains(), self.eps)
        else:
            normed, residual = self._normalize(hidden), hidden
        remade_by(normed, self._normalize, hidden)
        return (normed, residual) if self.returns_residual else normed

    def _normalize(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, self.gains(), self.eps)


class ZeroCenteredRMSNorm(RMSNorm):
    def gains(self) -> torch.Tensor:
        return 1 + self.weight.float()  # The sum would lose most of a bf16 weight's digits.


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor | None, eps: Any) -> torch.Tensor:
    if is_fusing("norm"):
        return _rms_norm(hidden, weight, eps)
    return accelerator_of(hidden.device).rms_norm(hidden, weight, eps)


def normalized(hidden: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    """An RMS norm in fp32, to be part of a formula."""
    wide = hidden.float()
    unit = wide * (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return unit if weight is None else unit * weight


@fused
def _rms_norm(hidden: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return normalized(hidden, weight, eps).to(hidden.dtype)


def gated_rms_norm(hidden: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Return the norm times silu(gate)."""
    output = _gated_rms_norm(hidden, gate, weight, eps)
    return remade_by(output, lambda *kept: _gated_rms_norm(*kept, eps), hidden, gate, weight)


@fused
def _gated_rms_norm(hidden: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (normalized(hidden, weight, eps) * F.silu(gate.float())).to(hidden.dtype)


def sigmoid_gated(values: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return remade_by(_sigmoid_gated(values, gate), _sigmoid_gated, values, gate)


@fused
def _sigmoid_gated(values: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return (values * gate.float().sigmoid()).to(values.dtype)


@fused
def _rms_norm_and_input(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    return normalized(hidden, weight, eps).to(hidden.dtype), hidden


@fused
def _normed_heads(
    heads: torch.Tensor, weight: torch.Tensor, eps: float, cos: torch.Tensor, sin: torch.Tensor, adjacent_pairs: bool
) -> torch.Tensor:
    turned = rotated(normalized(heads, weight, eps), cos.unsqueeze(1), sin.unsqueeze(1), adjacent_pairs)
    return turned.flatten(1, 2).to(heads.dtype)


def activate(function: Activation, inputs: torch.Tensor) -> torch.Tensor:
    """Each is one kernel already. Only the tanh GELU gains by compiling."""
    kernel = _fused_gelu_tanh if is_fusing() and function is gelu_tanh else function
    return remade_by(kernel(inputs), kernel, inputs)


def quick_gelu(inputs: torch.Tensor) -> torch.Tensor:
    return inputs * torch.sigmoid(1.702 * inputs)


def gelu_tanh(inputs: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        return F.gelu(inputs, approximate="tanh")
    wide = inputs.float()  # The same with a sigmoid, which the CPU computes in half the time of a tanh.
    return (wide * (wide * (1 + _GELU_CUBIC * wide * wide) * _GELU_GAIN).sigmoid()).to(inputs.dtype)


_fused_gelu_tanh = fused(gelu_tanh)


def activate_gated(function: Activation, gate_up: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """Return function(gate) x up of the two halves, times a weight for each row if there is one."""

    def gated(*inputs: torch.Tensor) -> torch.Tensor:
        return (_gated if is_fusing() else _Gated.apply)(function, inputs[0], inputs[1] if inputs[1:] else None)

    inputs = [gate_up] if weights is None else [gate_up, weights]
    return remade_by(gated(*inputs), gated, *inputs)


@fused
def _gated(function: Activation, gate_up: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    inner = function(gate) * up
    return (inner if weights is None else inner * weights).to(gate_up.dtype)


aten = torch.ops.aten
# Each activation's kernels that write into a given tensor, and their options.
_IN_PLACE: dict[Activation, tuple[Any, Any, dict[str, str]]] = {
    F.silu: (aten.silu.out, aten.silu_backward.grad_input, {}),
    F.gelu: (aten.gelu.out, aten.gelu_backward.grad_input, {}),
    gelu_tanh: (aten.gelu.out, aten.gelu_backward.grad_input, {"approximate": "tanh"}),
}


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Activation, gate_up: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(gate_up, weights)
        ctx.function, (gate, up) = function, gate_up.chunk(2, dim=-1)
        inner = function(gate).mul_(up)
        return inner if weights is None else inner.mul_(weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, torch.Tensor | None]:
        (gate_up, weights), (forward, backward, options) = ctx.saved_tensors, _IN_PLACE[ctx.function]
        result, of_weights = torch.empty_like(gate_up), None
        (gate, up), (of_gate, of_up) = gate_up.chunk(2, dim=-1), result.chunk(2, dim=-1)
        forward(gate, out=of_up, **options).mul_(gradient)
        backward(torch.mul(gradient, up, out=of_gate), gate, grad_input=of_gate, **options)
        if weights is not None:
            of_weights = (of_up * up).sum(dim=-1, keepdim=True, dtype=weights.dtype)
            result.mul_(weights)
        return None, result, of_weights
