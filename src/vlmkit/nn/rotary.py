"""Rotary position embeddings: plain, scaled, interleaved M-RoPE and 2D."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vlmkit.nn.fusion import compiled, is_fusing
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.specs.stack import Rotary


@dataclass(frozen=True)
class Rotation:
    cos: torch.Tensor  # [length, 1, pairs], fp32
    sin: torch.Tensor
    adjacent_pairs: bool

    def __call__(self, heads: torch.Tensor) -> torch.Tensor:
        """Rotate [length, heads, head size]."""
        return _Rotate.apply(heads, self)

    def turn(self, heads: torch.Tensor, direction: int) -> torch.Tensor:
        if is_fusing("adjacent rotary" if self.adjacent_pairs else None):
            return _turned(heads, self.cos, self.sin, self.adjacent_pairs, direction)
        if (channels := 2 * self.cos.shape[-1]) < heads.shape[-1]:
            return torch.cat([self.turn(heads[..., :channels], direction), heads[..., channels:]], dim=-1)
        if self.adjacent_pairs and accelerator_of(heads.device).rotates_as_complex:
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * torch.complex(self.cos, direction * self.sin)).flatten(-2).to(heads.dtype)
        shape, axis = ((-1, 2), -1) if self.adjacent_pairs else ((2, -1), -2)
        pairs = heads.unflatten(-1, shape)
        turned = pairs * self.cos.unsqueeze(axis)
        turned.select(axis, 0).addcmul_(pairs.select(axis, 1), self.sin, value=-direction)
        turned.select(axis, 1).addcmul_(pairs.select(axis, 0), self.sin, value=direction)
        return turned.flatten(-2).to(heads.dtype)


def rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, adjacent_pairs: bool) -> torch.Tensor:
    """The turn in fp32, to be part of a formula."""
    shape, axis = ((-1, 2), -1) if adjacent_pairs else ((2, -1), -2)
    wide, channels = heads.float(), 2 * cos.shape[-1]
    pairs = wide[..., :channels].unflatten(-1, shape)
    # A flip and a sign, as the compiler would store the halves of a stack in fp32.
    signs = torch.arange(-1, 2, 2, device=heads.device).view((2,) if adjacent_pairs else (2, 1))
    turned = (pairs * cos.unsqueeze(axis) + pairs.flip(axis) * sin.unsqueeze(axis) * signs).flatten(-2)
    return torch.cat([turned, wide[..., channels:]], dim=-1) if channels < heads.shape[-1] else turned


@compiled
def _turned(
    heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, adjacent_pairs: bool, direction: int
) -> torch.Tensor:
    return rotated(heads, cos, direction * sin, adjacent_pairs).to(heads.dtype)


class _Rotate(torch.autograd.Function):
    """The gradient is the same turn backwards, which takes half of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        ctx.rotation = rotation
        return rotation.turn(heads, 1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.rotation.turn(gradient.contiguous(), -1), None


def text_rotation(rotary: Rotary, head_dim: int, positions: torch.Tensor) -> Rotation:
    """`positions` is [length, 1], or [length, 3] for M-RoPE."""
    return _rotation(rotary, positions, *_text_frequencies(rotary, rotary.channels or head_dim, positions.device))


def image_rotation(rotary: Rotary, head_dim: int, coordinates: torch.Tensor) -> Rotation:
    """The first half of the pairs turns with the first coordinate, and the rest with the second."""
    return _rotation(rotary, coordinates, *_image_frequencies(rotary, head_dim, coordinates.device))


def _rotation(
    rotary: Rotary, positions: torch.Tensor, frequencies: torch.Tensor, axes: torch.Tensor, gain: float = 1.0
) -> Rotation:
    angles = (positions.index_select(1, axes).float() * frequencies).unsqueeze(1)
    return Rotation(angles.cos() * gain, angles.sin() * gain, rotary.adjacent_pairs)


def _plain_frequencies(theta: float, channels: int) -> torch.Tensor:
    return 1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)


@functools.cache
def _image_frequencies(rotary: Rotary, head_dim: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    per_axis = _plain_frequencies(rotary.theta, head_dim // 2)
    axes = torch.arange(head_dim // 2, device=device) // len(per_axis)
    return per_axis.repeat(2).to(device, non_blocking=True), axes


@functools.cache
def _text_frequencies(rotary: Rotary, head_dim: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Return each pair's frequency, the position axis that it turns with, and YaRN's gain."""
    frequencies, gain = _plain_frequencies(rotary.theta, head_dim), 1.0
    if scaling := rotary.scaling:
        config = PreTrainedConfig(head_dim=head_dim, hidden_size=head_dim, num_attention_heads=1)
        rope = {"rope_theta": rotary.theta, "original_max_position_embeddings": scaling.original_length}
        config.rope_parameters = rope | dict(scaling.settings)
        frequencies, gain = ROPE_INIT_FUNCTIONS[scaling.kind](config, "cpu")
    axes = torch.zeros(head_dim // 2, dtype=torch.int64, device="cpu")
    if rotary.sections:  # Time, height, width, time, ... until height and width have their share.
        for axis in (1, 2):
            axes[axis : 3 * rotary.sections[axis] : 3] = axis
    return frequencies.to(device, non_blocking=True), axes.to(device, non_blocking=True), gain
