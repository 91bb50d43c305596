"""Pixels stay bytes until they reach the device, where each is looked up in its processor's table of values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vlmkit.data.batch import Patches

AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # For transformers' processors.
_LEVELS = 256


class PixelRun(NamedTuple):
    """Consecutive patches. Those that no run covers are zero."""

    first: int
    values: torch.Tensor  # [patches, frames, pixels of a patch, 3], uint8. One frame stands for all of a patch's.
    palette: torch.Tensor  # [3 x 256]

    def moved(self, patches: int) -> "PixelRun":
        return self._replace(first=self.first + patches)


def palette_of(processor: Any) -> torch.Tensor:
    """What an image or video processor makes of each byte in each channel, with its own rounding."""
    ramp = torch.arange(_LEVELS, dtype=torch.uint8).repeat(1, 3, 1, 1)
    names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
    settings = (tuple(each) if isinstance(each := getattr(processor, name), list) else each for name in names)
    return processor.rescale_and_normalize(ramp, *settings).float().flatten()


def cut_up(frames: torch.Tensor, patch: int, merge: int = 1) -> torch.Tensor:
    """Return the `values` of [frames, 3, height, width], row by row of squares of `merge` x `merge` patches."""
    count, _, height, width = frames.shape
    sides = (count, height // (merge * patch), merge, patch, width // (merge * patch), merge, patch, 3)
    squares = frames.byte().permute(0, 2, 3, 1).reshape(sides).permute(1, 4, 2, 5, 0, 3, 6, 7)
    return squares.contiguous().view(-1, count, patch * patch, 3)


def with_pixels(patches: Patches, runs: Sequence[PixelRun], width: int, device: torch.device) -> Patches:
    """Move patches to the device, and fill in their `width` values each, by channel, then frame, then pixel."""
    pixels = torch.zeros(len(patches.pixels), width, dtype=patches.pixels.dtype, device=device)
    channel_starts = torch.arange(0, 3 * _LEVELS, _LEVELS, dtype=torch.int32, device=device).view(3, 1, 1)
    for first, values, palette in runs:
        by_channel = values.to(device, non_blocking=True).permute(0, 3, 1, 2)
        places = by_channel.to(torch.int32, memory_format=torch.contiguous_format).add_(channel_starts)
        found = palette.to(device, non_blocking=True).to(pixels.dtype).index_select(0, places.view(-1))
        pixels[first : first + len(values)].view(len(values), 3, -1, values.shape[2]).copy_(found.view(places.shape))
    return replace(patches.to(device), pixels=pixels)
