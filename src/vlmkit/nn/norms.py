"""Norms with the constructor that Megatron's layer specs call. Only their input is kept for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from vlmkit.nn.linear import remade_by
from vlmkit.parallel.replicas import tag


def torch_norm(config: TransformerConfig, hidden_size: int, eps: float) -> torch.nn.Module:
    kind = RMSNorm if config.normalization == "RMSNorm" else LayerNorm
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


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor | None, eps: Any) -> torch.Tensor:
    if hidden.is_cuda:
        return F.rms_norm(hidden, hidden.shape[-1:], weight, eps)
    return _CpuRMSNorm.apply(hidden, weight, eps)


class _CpuRMSNorm(torch.autograd.Function):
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
        of_hidden, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden.float(), [width], torch.zeros_like(scale), scale.contiguous(), gains, None, wanted
        )
        # A layer norm also takes out the mean, which ours leaves in.
        return of_hidden.add_((gradient @ gains).unsqueeze(-1) * scale / width), of_weight, None
