"""Qwen3-VL's task encoder: an image keeps its shape, and its tokens get a time, a row and a column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vlmkit.base.errors import InputError
from vlmkit.data.batch import Patches, Segments
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer, chat_template
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid, VideoEncoder
from vlmkit.models.prompts.qwen3_vl_video import VIDEO_MARKUP, Qwen3VLVideoEncoder
from vlmkit.models.towers.qwen3_vl import Qwen3VLTower

_SPECIAL_TOKENS = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")


class Qwen3VLTaskEncoder(ChatTaskEncoder[Qwen3VLTower]):
    placeholder = feature_token = "<|image_pad|>"

    @classmethod
    def builtin_processor(cls, tower: Qwen3VLTower) -> Any:
        tokenizer = byte_tokenizer(
            [f"<|{name}|>" for name in _SPECIAL_TOKENS], eos_token="<|im_end|>", pad_token="<|endoftext|>"
        )
        template = chat_template(
            "", "<|im_start|>", "\n", "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>\n", VIDEO_MARKUP
        )
        token_pixels = (tower.patch * tower.merge) ** 2
        settings = _patch_settings(tower) | {
            "size": {"shortest_edge": 4 * token_pixels, "longest_edge": 1024 * token_pixels},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        whole_video = {"shortest_edge": 4 * token_pixels, "longest_edge": 8192 * token_pixels}
        images, videos = Qwen2VLImageProcessor(**settings), Qwen3VLVideoProcessor(**settings | {"size": whole_video})
        return Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        images = self.processor.image_processor
        for name, expected in _patch_settings(self.tower).items():
            if getattr(images, name, None) != expected:
                raise InputError(
                    f"the processor's {name} is not the model's {expected}; choose another model.processor"
                )
        most = max_pixels or max(images.size["longest_edge"], min_pixels or 0)
        images.size = SizeDict(shortest_edge=min_pixels or min(images.size["shortest_edge"], most), longest_edge=most)

    def video_encoder(self) -> VideoEncoder | None:
        videos = getattr(self.processor, "video_processor", None)
        if any(getattr(videos, name, None) != value for name, value in _patch_settings(self.tower).items()):
            return None
        return Qwen3VLVideoEncoder(videos, self.token_id(Qwen3VLVideoEncoder.placeholder), self.data, self._as_patches)

    def image_grid(self, height: int, width: int) -> ImageGrid:
        size, side = self.processor.image_processor.size, self.tower.patch * self.tower.merge
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        return height // side, width // side

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        return np.full(grid[0] * grid[1], self.feature_id)

    def encode_image(self, image: Image.Image) -> tuple[Patches, ImageGrid]:
        processed = self.processor.image_processor(images=[image], return_tensors="pt")
        (_, height, width), merge = processed["image_grid_thw"][0].tolist(), self.tower.merge
        grid = height // merge, width // merge
        return self._as_patches(processed["pixel_values"], grid), grid

    def _as_patches(self, pixels: torch.Tensor, grid: ImageGrid) -> Patches:
        (rows, columns), merge = grid, self.tower.merge
        height, width = rows * merge, columns * merge
        row_major = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        coordinates = row_major.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, 2)
        taps = _bilinear_taps(coordinates, torch.tensor([height, width]), self.tower.position_grid)
        return Patches(pixels, coordinates, *taps, Segments.of([height * width]), rows * columns)

    def blank_image(self) -> Patches:
        return Patches.blank(self.tower.merge**2, values=self.tower.patch_values, taps=4)

    def positions(self, tokens: np.ndarray, grids: Sequence[ImageGrid]) -> np.ndarray:
        """An image's tokens count rows and columns from one position, and the text goes on after its longer side."""
        advance, offsets = np.ones(len(tokens), np.int64), np.zeros((len(tokens), 3), np.int64)
        slots = np.flatnonzero(np.isin(tokens, self.slot_ids))
        for rows, columns in grids:
            own, slots = np.split(slots, [rows * columns])
            offsets[own, 1:] = np.indices((rows, columns)).reshape(2, -1).T
            advance[own], advance[own[-1]] = 0, max(rows, columns)
        return (advance.cumsum() - advance)[:, None] + offsets


def _patch_settings(tower: Qwen3VLTower) -> dict[str, Any]:
    return {"patch_size": tower.patch, "merge_size": tower.merge, "temporal_patch_size": tower.frames_per_patch}


def _bilinear_taps(coordinates: torch.Tensor, size: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the four table rows around each patch and their weights, with the corners of grid and table aligned."""
    place = coordinates.float() * (side - 1) / (size - 1).clamp(min=1)
    before, fraction = place.floor().long(), place.frac()
    ends = torch.stack([before, (before + 1).clamp(max=side - 1)], dim=2)  # [patches, axis, 2]
    weights = torch.stack([1 - fraction, fraction], dim=2)
    rows = ends[:, 0, :, None] * side + ends[:, 1, None, :]
    return rows.flatten(1), (weights[:, 0, :, None] * weights[:, 1, None, :]).flatten(1)
