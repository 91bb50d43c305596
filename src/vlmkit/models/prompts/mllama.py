"""Llama 3.2 Vision's task encoder: an image stays one token in the text, and its tiles go beside it.

The weights are served with some oddities, which we keep. An image's padding tiles, and the empty tokens that round each
tile up to a multiple of 8, do pass through the tower and are seen by the real ones; they only cannot see each other.
Text before a sample's first image attends to all of its images' tiles, and only its MLP output is dropped.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.energon import stateless
from PIL import Image
from transformers import MllamaImageProcessor, MllamaProcessor
from transformers.models.mllama.image_processing_mllama import get_all_supported_aspect_ratios, get_optimal_tiled_canvas

from vlmkit.base.errors import InputError
from vlmkit.config.schema import DataConfig
from vlmkit.data.batch import BatchForm, CrossBatch, EncodedSample, InlineTileBatch, Patches, Segments, TileBatch
from vlmkit.data.encoding.byte_tokenizer import byte_tokenizer, chat_template
from vlmkit.data.encoding.pixels import AS_BYTES, PixelRun, cut_up
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, ImageGrid, WithTower
from vlmkit.data.media.images import Size, capped
from vlmkit.models.towers.mllama import MllamaTower

_SPECIAL_TOKENS = ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id", "python_tag", "image")
_UNPACKED_MULTIPLE = 64
_FP8_ROWS = 16  # The features feed the decoder's linears, which in FP8 take rows in multiples of this.


class MllamaTaskEncoder(ChatTaskEncoder[MllamaTower]):
    placeholder = feature_token = "<|image|>"

    def __init__(self, architecture: WithTower[MllamaTower], processor: Any, data: DataConfig, form: BatchForm) -> None:
        if not data.pack:
            multiple = math.lcm(_UNPACKED_MULTIPLE, form.shards * form.shard_multiple)
            form = replace(form, shard_multiple=multiple // form.shards)
        super().__init__(architecture, processor, data, form)

    @classmethod
    def builtin_processor(cls, tower: MllamaTower) -> Any:
        start, end = "<|begin_of_text|>", "<|eot_id|>"
        tokenizer = byte_tokenizer(
            [f"<|{name}|>" for name in _SPECIAL_TOKENS], bos_token=start, eos_token=end, pad_token="<|end_of_text|>"
        )
        template = chat_template(start, "<|start_header_id|>", "<|end_header_id|>\n\n", cls.placeholder, end)
        size, tiles = dict.fromkeys(("height", "width"), tower.tile), tower.tiles
        return MllamaProcessor(MllamaImageProcessor(size=size, max_image_tiles=tiles), tokenizer, template)

    def configure_images(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """The limits change nothing here, as every image costs the tower the same tiles and the text one token."""
        images, tile, tiles = self.processor.image_processor, self.tower.tile, self.tower.tiles
        if (getattr(images, "max_image_tiles", None), images.size["height"]) != (tiles, tile):
            raise InputError(f"the processor does not cut {tiles} tiles of {tile} px; choose another model.processor")
        if min_pixels:
            raise InputError("data.min_pixels does not apply to Llama 3.2 Vision, whose tiles are fixed; unset it")
        self.cell = tile

    def image_grid(self, size: Size, pixel_cap: int | None) -> ImageGrid:
        canvas = get_optimal_tiled_canvas(*capped(size, pixel_cap), self.tower.tiles, self.tower.tile)
        return int(canvas[0]) // self.tower.tile, int(canvas[1]) // self.tower.tile

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        return np.array([self.feature_id])

    def image_cost(self, grid: ImageGrid) -> int:
        return self.tower.tiles * self.tower.tile_tokens

    def image_patches(self, grid: ImageGrid) -> Patches:
        tiles, tokens, empty = self.tower.tiles, self.tower.tile_tokens, self.tower.empty_tokens
        tile_ids = (1 + get_all_supported_aspect_ratios(tiles).index(grid)) * tiles + torch.arange(tiles)
        # Place 0 is the class token. The empty tokens come last, and have no weight.
        places = F.pad(torch.arange(tokens).repeat(tiles), (0, tiles * empty))
        table_rows = torch.stack([places, torch.cat([tile_ids.repeat_interleave(n) for n in (tokens, empty)])], dim=1)
        real = grid[0] * grid[1] * tokens
        return Patches(
            pixels=torch.empty(len(places), 0),
            coordinates=torch.zeros_like(table_rows),
            table_rows=table_rows,
            table_weights=F.pad(torch.ones(tiles * tokens, 2), (0, 0, 0, tiles * empty)),
            segments=Segments.of([real, len(places) - real]),
            features=1,
        )

    def cut_image(self, picture: Image.Image, grid: ImageGrid, pixel_cap: int | None) -> list[PixelRun]:
        tiles = self.processor.image_processor(images=[[picture]], **AS_BYTES)["pixel_values"][0, 0]
        real, step, patch = tiles[: grid[0] * grid[1]].split(1), self.tower.tile_tokens, self.tower.patch
        return [PixelRun(1 + number * step, cut_up(tile, patch), self.palette) for number, tile in enumerate(real)]

    def blank_image(self) -> Patches:
        return Patches.blank(_FP8_ROWS, values=self.tower.patch_values, taps=2)

    def _tiled(self, rows: Sequence[Sequence[EncodedSample]]) -> tuple[TileBatch, list[range]]:
        """Return the batch for the tower, and where in it each image's real tiles are."""
        packed = ChatTaskEncoder.batch(self, rows)
        bounds, images = (
            packed.images.segments.boundaries.tolist(),
            sum(len(each.images) for row in rows for each in row),
        )
        starts, real_ends = bounds[0 : 2 * images : 2], bounds[1 : 2 * images : 2]
        tower = [
            [range(start, end)]
            for start, real_end, whole_end in zip(starts, real_ends, bounds[2::2], strict=False)
            for end in (whole_end, real_end)
        ]
        tower += [[range(*bounds[-2:])]] * (len(bounds) - 1 - len(tower))  # The batch's padding sees itself.
        keys, index = _joined(tower)
        return TileBatch(**vars(packed), tower_keys=keys, tower_key_index=index), list(map(range, starts, real_ends))

    @stateless
    def batch(self, rows: Sequence[Sequence[EncodedSample]]) -> TileBatch:
        packed, real = self._tiled(rows)
        real_tiles = iter(real)
        spans = [
            span
            for row in rows
            for sample in row
            for span in self._spans(sample.tokens, [next(real_tiles) for _ in sample.images])
        ]
        spans = [span for span in [*spans, _blind(len(packed.tokens) - packed.token_count)] if span[0]]
        lengths, seen, gates = zip(*spans, strict=True)
        cross_keys, cross_key_index = _joined(seen)
        return CrossBatch(
            **vars(packed),
            cross_queries=Segments.of(lengths),
            cross_keys=cross_keys,
            cross_key_index=cross_key_index,
            cross_gates=torch.from_numpy(np.repeat(gates, lengths, axis=0)),
        )

    def _spans(self, tokens: np.ndarray, real_tiles: list[range]) -> Iterator["_Span"]:
        """A token sees the latest image before it, and the images that stand directly before that one."""
        places = np.flatnonzero(tokens == self.feature_id).tolist()
        if not places:
            yield _blind(len(tokens))
            return
        all_tiles = self.tower.tiles * self.tower.tile_tokens
        yield places[0], [range(image.start, image.start + all_tiles) for image in real_tiles], (True, False)
        seen: list[range] = []
        for place, end, image in zip(places, [*places[1:], len(tokens)], real_tiles, strict=True):
            seen = [*seen, image] if place - 1 in places else [image]
            yield end - place, seen, (True, True)


class InlineMllamaTaskEncoder(MllamaTaskEncoder):
    """For a decoder without cross-attention: each token of an image's real tiles is a token of the text."""

    def image_tokens(self, grid: ImageGrid) -> np.ndarray:
        return np.full(self.image_cost(grid), self.feature_id)

    def image_cost(self, grid: ImageGrid) -> int:
        return grid[0] * grid[1] * self.tower.tile_tokens

    def image_patches(self, grid: ImageGrid) -> Patches:
        return replace(super().image_patches(grid), features=self.image_cost(grid))

    @stateless
    def batch(self, rows: Sequence[Sequence[EncodedSample]]) -> TileBatch:
        packed, real = self._tiled(rows)
        return InlineTileBatch(**vars(packed), real_tokens=_joined([real or [range(0)]])[1])


_Span = tuple[int, list[range], tuple[bool, bool]]  # Tokens, the tower's tokens that they see, and their gates.


def _blind(tokens: int) -> _Span:
    """Text without images skips the layer. It is given one key, as the kernels need some."""
    return tokens, [range(1)], (False, False)


def _joined(windows: Sequence[list[range]]) -> tuple[Segments, torch.Tensor]:
    index = torch.cat([torch.arange(keys.start, keys.stop) for window in windows for keys in window])
    return Segments.of([sum(map(len, window)) for window in windows]), index
