"""Norms and activations, of which only the input is kept for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from vlmkit.nn.linear import remade_by
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.parallel.groups import tag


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
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return remade_by(self._normalize(hidden), self._normalize, hidden)

    def _normalize(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class ZeroCenteredRMSNorm(RMSNorm):
    def _normalize(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, 1 + self.weight.float(), self.eps)  # The sum would lose most of a bf16 weight's digits.


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor | None, eps: Any) -> torch.Tensor:
    return accelerator_of(hidden.device).rms_norm(hidden, weight, eps)


def activate(function: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    return remade_by(function(inputs), function, inputs)


def activate_gated(function: Callable[[torch.Tensor], torch.Tensor], gate_up: torch.Tensor) -> torch.Tensor:
    """Return function(gate) x up of the two halves. Only SwiGLU has a backward pass that keeps nothing more."""
    if function is F.silu:
        return swiglu(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    return function(gate) * up


def swiglu(gate_up: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """Return silu(gate) x up of the two halves, times a weight for each row if there is one."""
    return remade_by(_SwiGLU.apply(gate_up, weights), _swiglu, gate_up, *([] if weights is None else [weights]))


def _swiglu(gate_up: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    inner = F.silu(gate).mul_(up)
    return inner if weights is None else inner.mul_(weights)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(gate_up, weights)
        return _swiglu(gate_up, weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        gate_up, weights = ctx.saved_tensors
        result, of_weights = torch.empty_like(gate_up), None
        (gate, up), (of_gate, of_up) = gate_up.chunk(2, dim=-1), result.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=of_up).mul_(gradient)
        torch.ops.aten.silu_backward.grad_input(torch.mul(gradient, up, out=of_gate), gate, grad_input=of_gate)
        if weights is not None:
            of_weights = (of_up * up).sum(dim=-1, keepdim=True, dtype=weights.dtype)
            result.mul_(weights)
        return result, of_weights
