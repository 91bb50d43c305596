"""LLaVA's task encoder: an image is one run of tokens, with no marks around it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import (
    AutoImageProcessor,
    CLIPImageProcessor,
    LlavaProcessor,
    Siglip2ImageProcessor,
    SiglipImageProcessor,
)
from transformers.image_utils import SizeDict
from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

from vlmkit.base.errors import InputError
from vlmkit.data.batch import Patches, Segments
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer, chat_template
from vlmkit.data.encoding.pixels import AS_BYTES, PixelRun, cut_up
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid
from vlmkit.data.media.images import Size
from vlmkit.models.towers.contrastive import ContrastiveTower, NaFlexTower, SquareTower

_IMAGE = "<image>"


class _LlavaTaskEncoder[Tower: ContrastiveTower](ChatTaskEncoder[Tower]):
    placeholder = feature_token = _IMAGE

    @classmethod
    def processor_for_images(cls, tower: Tower, folder: Path) -> Any:
        """The folder of a CLIP or a SigLIP model has a processor of another kind, or only the images'."""
        return _processor(tower, AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if min_pixels:
            raise InputError(
                "data.min_pixels does not apply to a tower that enlarges every image to its size; unset it"
            )
        self.processor.image_token_id = self.feature_id  # It may have been made around another tokenizer.


def _processor(tower: ContrastiveTower, images: Any) -> Any:
    end = "<|im_end|>"
    tokenizer = byte_tokenizer(["<|endoftext|>", "<|im_start|>", end, _IMAGE], eos_token=end, pad_token="<|endoftext|>")
    class_tokens = int(isinstance(tower, SquareTower) and tower.class_token)
    return LlavaProcessor(
        images,
        tokenizer,
        patch_size=tower.patch,
        vision_feature_select_strategy="default" if class_tokens else "full",
        chat_template=chat_template("", "<|im_start|>", "\n", _IMAGE, f"{end}\n"),
        num_additional_image_tokens=class_tokens,
    )


class SquareTaskEncoder(_LlavaTaskEncoder[SquareTower]):
    @classmethod
    def builtin_processor(cls, tower: SquareTower) -> Any:
        square = dict.fromkeys(("height", "width"), tower.side)
        if tower.class_token:
            return _processor(tower, CLIPImageProcessor(size={"shortest_edge": tower.side}, crop_size=square))
        return _processor(tower, SiglipImageProcessor(size=square))

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """The processor follows the tower, whose size `model.overrides` may have changed."""
        super().configure_images(min_pixels, max_pixels)
        images, side = self.processor.image_processor, self.tower.side
        if not isinstance(images, CLIPImageProcessor | SiglipImageProcessor) or not images.do_resize:
            raise InputError(
                "the processor does not scale images as CLIP's or SigLIP's; choose another model.processor"
            )
        square = SizeDict(height=side, width=side)
        if not images.do_center_crop:
            images.size = square
        elif images.crop_size.height != side or images.crop_size.width != side:
            images.size, images.crop_size = SizeDict(shortest_edge=side), square
        self.cell, self.processor.patch_size = side, self.tower.patch

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        return 1, 1

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        return np.full(self.tower.grid**2, self.feature_id)

    def image_patches(self, grid: ImageGrid) -> Patches:
        length = self.tower.length
        return Patches(
            pixels=torch.empty(length, 0),
            coordinates=torch.zeros(length, 2, dtype=torch.int64),
            table_rows=torch.arange(length).unsqueeze(1),
            table_weights=torch.ones(length, 1),
            segments=Segments.of([length]),
            features=self.tower.grid**2,
        )

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        """An empty patch holds a class token's place."""
        tower, square = self.tower, self.processor.image_processor(images=[picture], **AS_BYTES)["pixel_values"]
        seen = slice(tower.grid * tower.patch)
        return [PixelRun(int(tower.class_token), cut_up(square[:, :, seen, seen], tower.patch), self.palette)]

    def blank_image(self) -> Patches:
        return Patches.blank(patches=1, values=self.tower.patch_values, taps=1)


class NaFlexTaskEncoder(_LlavaTaskEncoder[NaFlexTower]):
    @classmethod
    def builtin_processor(cls, tower: NaFlexTower) -> Any:
        return _processor(tower, Siglip2ImageProcessor(patch_size=tower.patch, max_num_patches=tower.grid**2))

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        super().configure_images(min_pixels, max_pixels)
        images, patch = self.processor.image_processor, self.tower.patch
        if not isinstance(images, Siglip2ImageProcessor) or images.patch_size != patch or not images.do_resize:
            raise InputError(f"the processor does not cut NaFlex patches of {patch} px; choose another model.processor")
        if max_pixels:
            images.max_num_patches = max(1, max_pixels // patch**2)
        self.cell, self.enlarged_pixels = patch, images.max_num_patches * patch**2

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        height, width = get_image_size_for_max_num_patches(*size, self.cell, self._most_patches(pixel_cap))
        return height // self.cell, width // self.cell

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        return np.full(grid[0] * grid[1], self.feature_id)

    def image_patches(self, grid: ImageGrid) -> Patches:
        """`table_weights` has each patch's weights for the table's rows, and then those for its columns."""
        side, coordinates = self.tower.grid, torch.cartesian_prod(*map(torch.arange, grid))
        scaled = (F.interpolate(torch.eye(side)[None, None], (n, side), mode="bilinear", antialias=True) for n in grid)
        weights = torch.cat([each[0, 0, places] for each, places in zip(scaled, coordinates.T, strict=True)], dim=1)
        count, no_rows = len(weights), torch.zeros(weights.shape, dtype=torch.int64)
        return Patches(torch.empty(count, 0), coordinates, no_rows, weights, Segments.of([count]), count)

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        cut = self.processor.image_processor(
            images=[picture], max_num_patches=self._most_patches(pixel_cap), **AS_BYTES
        )
        patches = cut["pixel_values"][0, : grid[0] * grid[1]]
        return [PixelRun(0, patches.byte().view(len(patches), 1, -1, 3), self.palette)]

    def blank_image(self) -> Patches:
        return Patches.blank(patches=1, values=self.tower.patch_values, taps=2 * self.tower.grid)

    def _most_patches(self, pixel_cap: int | None) -> int:
        return max(1, min(self.enlarged_pixels, pixel_cap or self.enlarged_pixels) // self.cell**2)
