"""Llama 4's task encoder: an image becomes a grid of tiles and, if there are several, one tile of the whole."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import Llama4ImageProcessor, Llama4Processor
from transformers.image_utils import SizeDict
from transformers.models.llama4.image_processing_llama4 import find_supported_resolutions, get_best_fit

from vlmkit.base.errors import InputError
from vlmkit.data.batch import Patches, Segments
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer, chat_template
from vlmkit.data.encoding.pixels import AS_BYTES, PixelRun, cut_up
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid
from vlmkit.data.media.images import Size, capped
from vlmkit.models.towers.llama4 import Llama4Tower

_CHAT_TOKENS = ("begin_of_text", "end_of_text", "header_start", "header_end", "eot", "finetune_right_pad")
_IMAGE_TOKENS = ("image_start", "image_end", "tile_x_separator", "tile_y_separator", "image", "patch")


class Llama4TaskEncoder(ChatTaskEncoder[Llama4Tower]):
    placeholder = "<|image|>"
    feature_token = "<|patch|>"

    @classmethod
    def builtin_processor(cls, tower: Llama4Tower) -> Any:
        tokenizer = byte_tokenizer(
            [f"<|{name}|>" for name in _CHAT_TOKENS + _IMAGE_TOKENS],
            bos_token="<|begin_of_text|>",
            eos_token="<|eot|>",
            pad_token="<|finetune_right_pad|>",
        )
        template = chat_template(
            "<|begin_of_text|>", "<|header_start|>", "<|header_end|>\n\n", cls.placeholder, "<|eot|>"
        )
        images = Llama4ImageProcessor(size={"height": tower.tile, "width": tower.tile})
        return Llama4Processor(images, tokenizer, patch_size=tower.patch, chat_template=template)

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        images, tile = self.processor.image_processor, self.tower.tile
        if not hasattr(images, "max_patches") or (images.size["height"], images.size["width"]) != (tile, tile):
            raise InputError(f"the processor does not cut the model's {tile} px tiles; choose another model.processor")
        if min_pixels:
            raise InputError(
                "data.min_pixels does not apply to Llama 4, which enlarges every image to a tile; unset it"
            )
        if max_pixels:
            images.max_patches = max(1, max_pixels // tile**2)
        self._canvases = torch.tensor(find_supported_resolutions(images.max_patches, SizeDict(height=tile, width=tile)))
        self.cell, self._ids = tile, {name: self.token_id(f"<|{name}|>") for name in _IMAGE_TOKENS}

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        enlarges = self.processor.image_processor.resize_to_max_canvas
        canvas = get_best_fit(capped(size, pixel_cap), self._canvases, enlarges)
        rows, columns = (canvas // self.tower.tile).tolist()
        return rows, columns

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        (rows, columns), ids = grid, self._ids
        tile = [ids["patch"]] * self.tower.tokens_per_tile
        row = [*tile, ids["tile_x_separator"]] * (columns - 1) + [*tile, ids["tile_y_separator"]]
        tiles = row * rows if rows * columns > 1 else []
        return np.array([ids["image_start"], *tiles, ids["image"], *tile, ids["image_end"]])

    def image_patches(self, grid: ImageGrid) -> Patches:
        tiles, side = grid[0] * grid[1] + (grid != (1, 1)), self.tower.grid
        table_rows = torch.arange(side**2 + 1).repeat(tiles).unsqueeze(1)
        return Patches(
            pixels=torch.empty(len(table_rows), 0),
            coordinates=_tile_coordinates(side).repeat(tiles, 1),
            table_rows=table_rows,
            table_weights=torch.ones(table_rows.shape),
            segments=Segments.of([side**2 + 1] * tiles),
            features=tiles * self.tower.tokens_per_tile,
        )

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        """An empty patch after each tile holds the class token's place."""
        tiles = self.processor.image_processor(images=[picture], **AS_BYTES)["pixel_values"].split(1)
        step, patch = self.tower.grid**2 + 1, self.tower.patch
        return [PixelRun(number * step, cut_up(tile, patch), self.palette) for number, tile in enumerate(tiles)]

    def blank_image(self) -> Patches:
        return Patches.blank(patches=1, values=self.tower.patch_values, taps=1)


@functools.cache
def _tile_coordinates(side: int) -> torch.Tensor:
    """Column and row, counted from 1; the class token is at 0."""
    patch = torch.arange(side**2)
    return F.pad(torch.stack([patch % side, patch // side], dim=1) + 1, (0, 0, 0, 1))
