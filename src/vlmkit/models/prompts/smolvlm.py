"""SmolVLM's task encoder: an image is scaled, even up, to a grid of tiles, and one tile of the whole comes last."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Idefics3ImageProcessor, Idefics3Processor
from transformers.image_utils import SizeDict

from vlmkit.base.errors import InputError
from vlmkit.data.batch import Patches, Segments
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer
from vlmkit.data.encoding.pixels import AS_BYTES, PixelRun, cut_up
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid
from vlmkit.data.media.images import Size
from vlmkit.models.towers.siglip import SiglipTower

_AROUND, _WHOLE, _END_OF_TURN = "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"
_BUILTIN_TILES_ALONG = 4
_BUILTIN_TEMPLATE = (
    "{{- bos_token -}}"
    "{%- for message in messages -%}"
    "{{- message['role'] | capitalize + (':' if message['content'][0]['type'] == 'image' else ': ') -}}"
    "{%- for part in message['content'] -%}{{- part['text'] if part['type'] == 'text' else '<image>' -}}{%- endfor -%}"
    "{{- eos_token + '\\n' -}}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt -%}Assistant:{%- endif -%}"
)


class SmolVLMTaskEncoder(ChatTaskEncoder[SiglipTower]):
    placeholder = feature_token = "<image>"

    @classmethod
    def builtin_processor(cls, tower: SiglipTower) -> Any:
        along, start, pad = range(_BUILTIN_TILES_ALONG), "<|im_start|>", "<|im_end|>"
        places = [_place(row, column) for row in along for column in along]
        tokens = [start, pad, _END_OF_TURN, _AROUND, _WHOLE, cls.placeholder, *places]
        tokenizer = byte_tokenizer(tokens, bos_token=start, eos_token=_END_OF_TURN, pad_token=pad)
        tile, tile_tokens = tower.tile, tower.tokens_per_tile
        images = Idefics3ImageProcessor(size={"longest_edge": len(along) * tile}, max_image_size={"longest_edge": tile})
        return Idefics3Processor(images, tokenizer, tile_tokens, chat_template=_BUILTIN_TEMPLATE)

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """Both limits become the length of an image's longer side, in whole tiles, which an export carries on."""
        images, tile, tokens = self.processor.image_processor, self.tower.tile, self.tower.tokens_per_tile
        cuts = getattr(images, "max_image_size", None) == {"longest_edge": tile}
        if not (cuts and images.do_resize and images.size.longest_edge) or self.processor.image_seq_len != tokens:
            raise InputError(
                f"the processor does not scale images to the model's tiles of {tile} px and {tokens} tokens; "
                "choose another model.processor"
            )
        if min_pixels:
            raise InputError("data.min_pixels does not apply to SmolVLM, which enlarges every image to tiles; unset it")
        edge = self._edge_within(images.size.longest_edge, max_pixels)
        if budget := self.data.max_image_tokens:
            along = math.isqrt(max(1, budget // tokens - 1))  # A square image takes along x along tiles, and one more.
            edge = min(edge, along * tile)
        images.size = SizeDict(longest_edge=edge)
        self.cell, self.enlarged_pixels = tile, edge**2

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        images = self.processor.image_processor
        _, rows, columns = images.get_number_of_image_patches(*size, self._settings(pixel_cap))
        return (rows, columns) if rows * columns > 1 else (1, 1)

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        """As text, since some tokenizers spell a tile's place with plain tokens."""
        (rows, columns), tile = grid, self.feature_token * self.tower.tokens_per_tile
        lines = ["".join(_AROUND + _place(row, column) + tile for column in range(columns)) for row in range(rows)]
        tiles = "\n".join(lines) + "\n\n" if rows * columns > 1 else ""
        return np.array(self.chat.ids(tiles + _AROUND + _WHOLE + tile + _AROUND))

    def image_patches(self, grid: ImageGrid) -> Patches:
        tiles, tower, side = grid[0] * grid[1] + (grid != (1, 1)), self.tower, self.tower.grid
        blocks = torch.arange(side**2).view(side // tower.merge, tower.merge, side // tower.merge, tower.merge)
        table_rows = _table_rows(side)[blocks.transpose(1, 2).flatten()].repeat(tiles).unsqueeze(1)
        return Patches(
            pixels=torch.empty(len(table_rows), 0),
            coordinates=torch.zeros(len(table_rows), 2, dtype=torch.int64),
            table_rows=table_rows,
            table_weights=torch.ones(table_rows.shape),
            segments=Segments.of([side**2] * tiles),
            features=tiles * tower.tokens_per_tile,
        )

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        settings, tower = AS_BYTES | self._settings(pixel_cap) | {"do_pad": False}, self.tower
        tiles = self.processor.image_processor(images=[[picture]], **settings)["pixel_values"][0].split(1)
        assert len(tiles) == grid[0] * grid[1] + (grid != (1, 1)), "the processor cuts the tiles that it counts"
        step = tower.grid**2
        return [
            PixelRun(n * step, cut_up(tile, tower.patch, tower.merge), self.palette) for n, tile in enumerate(tiles)
        ]

    def blank_image(self) -> Patches:
        return Patches.blank(self.tower.merge**2, values=self.tower.patch_values, taps=1)

    def _edge_within(self, edge: int, pixels: int | None) -> int:
        tile = self.tower.tile
        return min(edge, max(1, math.isqrt(pixels) // tile) * tile) if pixels else edge

    def _settings(self, pixel_cap: int | None) -> dict[str, Any]:
        edge = self._edge_within(self.processor.image_processor.size.longest_edge, pixel_cap)
        return {"size": {"longest_edge": edge}}


def _place(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


def _table_rows(side: int) -> torch.Tensor:
    """transformers sorts patches into buckets in fp32. Unless `side` is a power of two, some fall one short."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    along = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
    return (along[:, None] * side + along).flatten()
