"""Gemma 4's task encoder: an image keeps its shape, and is scaled, even up, to nearly a budget of tokens."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2.functional import resize
from transformers import Gemma4AudioFeatureExtractor, Gemma4ImageProcessor, Gemma4Processor, Gemma4VideoProcessor
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from vlmkit.base.errors import InputError
from vlmkit.data.batch import Patches, Segments
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer, chat_template
from vlmkit.data.encoding.pixels import PixelRun, cut_up
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid
from vlmkit.data.media.images import Size
from vlmkit.models.towers.gemma4 import TOKEN_BUDGETS, Gemma4Tower

_ROLES = {"bos_token": "<bos>", "eos_token": "<turn|>", "pad_token": "<pad>"}
_MEDIA = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
}


class Gemma4TaskEncoder(ChatTaskEncoder[Gemma4Tower]):
    placeholder = feature_token = _MEDIA["image_token"]

    @classmethod
    def builtin_processor(cls, tower: Gemma4Tower) -> Any:
        tokens = [*_ROLES.values(), "<|turn>", *_MEDIA.values(), "<|video|>"]
        tokenizer = byte_tokenizer(tokens, **_ROLES, **_MEDIA)
        template = chat_template("<bos>", "<|turn>", "\n", cls.placeholder, "<turn|>\n")
        settings = _patch_settings(tower)
        images, videos = Gemma4ImageProcessor(**settings), Gemma4VideoProcessor(**settings)
        return Gemma4Processor(Gemma4AudioFeatureExtractor(), images, tokenizer, videos, chat_template=template)

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """The limits choose the processor's budget, which an export carries on."""
        images, tower = self.processor.image_processor, self.tower
        for name, expected in (_patch_settings(tower) | {"do_resize": True}).items():
            if getattr(images, name, None) != expected:
                raise InputError(
                    f"the processor's {name} is not the model's {expected}; choose another model.processor"
                )
        if min_pixels:
            raise InputError("data.min_pixels does not apply to Gemma 4, which enlarges every image; unset it")
        self.cell = tower.patch * tower.merge
        budget = tower.budget_within(max_pixels) if max_pixels else images.max_soft_tokens
        budget = tower.budget_within(None, min(budget, self.data.max_image_tokens or TOKEN_BUDGETS[-1]))
        images.max_soft_tokens = self.processor.image_seq_length = budget
        self.enlarged_pixels = budget * self.cell**2

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        tower = self.tower
        budget = tower.budget_within(pixel_cap, self.processor.image_processor.max_soft_tokens)
        height, width = get_aspect_ratio_preserving_size(*size, tower.patch, budget * tower.merge**2, tower.merge)
        if max(height, width) > tower.positions * tower.patch:
            raise ValueError(f"its longer side takes more than the tower's {tower.positions} positions")
        return height // self.cell, width // self.cell

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        start, end = self.token_id(_MEDIA["boi_token"]), self.token_id(_MEDIA["eoi_token"])
        return np.array([start, *[self.feature_id] * (grid[0] * grid[1]), end])

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        """The model takes pixels from -1 to 1. They get there before they are rounded to its precision."""
        frame = torch.from_numpy(np.array(picture)).unsqueeze(0).permute(0, 3, 1, 2)
        method = pil_torch_interpolation_mapping[self.processor.image_processor.resample]
        frame = resize(frame, [count * self.cell for count in grid], method, antialias=True)
        return [PixelRun(0, cut_up(frame, self.tower.patch, self.tower.merge), 2 * (self.palette - 0.5))]

    def image_patches(self, grid: ImageGrid) -> Patches:
        (rows, columns), merge = grid, self.tower.merge
        row_major = torch.cartesian_prod(torch.arange(rows * merge), torch.arange(columns * merge))
        x_and_y = row_major.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, 2).flip(1)
        return Patches(
            pixels=torch.empty(len(x_and_y), 0),
            coordinates=x_and_y,
            table_rows=x_and_y + torch.tensor([0, self.tower.positions]),
            table_weights=torch.ones(x_and_y.shape),
            segments=Segments.of([len(x_and_y)]),
            features=rows * columns,
        )

    def blank_image(self) -> Patches:
        return Patches.blank(self.tower.merge**2, values=self.tower.patch_values, taps=2)


def _patch_settings(tower: Gemma4Tower) -> dict[str, Any]:
    return {"patch_size": tower.patch, "pooling_kernel_size": tower.merge}
