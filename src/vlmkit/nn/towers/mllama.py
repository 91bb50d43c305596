"""Llama 3.2 Vision's tower: a local and a global encoder over all of an image's tiles, with aspect-ratio embeddings."""

import torch
import torch.nn.functional as F

from vlmkit.data.cross_batch import CrossBatch
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.context import Windows
from vlmkit.nn.towers.patches import PatchEncoder, encode
from vlmkit.specs.stack import Stack


class GatedTable(torch.nn.Module):
    """For each aspect ratio, rows of the tower's width, behind a tanh gate."""

    def __init__(self, ratios: int, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.width = width
        self.table = torch.nn.Parameter(torch.empty(1 + ratios, rows * width, dtype=dtype))
        self.gate = torch.nn.Parameter(torch.empty(1, dtype=dtype))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return F.embedding(rows, self.table.view(-1, self.width)) * self.gate.tanh()


class MllamaEncoder(PatchEncoder):
    def __init__(
        self,
        shape: Stack,
        global_shape: Stack,
        options: BuildOptions,
        patch_values: int,
        tiles: int,
        tile_tokens: int,
        aspect_ratios: int,
        taps: tuple[int, ...],
    ) -> None:
        super().__init__(shape, options, patch_values, tile_tokens, bias=False)
        self.tile_tokens, self.taps = tile_tokens, taps
        self.class_embedding = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))
        self.input_tiles = GatedTable(aspect_ratios, tiles, shape.hidden, options.dtype)
        self.tile_positions = GatedTable(aspect_ratios, tiles * tile_tokens, shape.hidden, options.dtype)
        self.input_norm = self.build_norm()
        self.encoder = self.build_encoder(shape)
        self.output_norm = self.build_norm()
        self.output_tiles = GatedTable(aspect_ratios, tiles, shape.hidden, options.dtype)
        self.global_encoder = self.build_encoder(global_shape)

    def forward(self, batch: CrossBatch) -> torch.Tensor:
        """Return [own tokens, feature width]: the last output, then the tapped layers' interleaved by channel."""
        images = batch.images
        place, tile = self.shard(images.table_rows).unbind(1)
        patches = self.patch_embedding(self.shard(images.pixels)) + self.input_tiles(tile)
        hidden = torch.where((place == 0).unsqueeze(1), self.class_embedding, patches)
        hidden = hidden + self.tile_positions(tile * self.tile_tokens + place)
        hidden = hidden + (1 - self.tile_positions.gate.tanh()) * F.embedding(place, self.position_table)
        hidden = self.input_norm(hidden) * self.shard(images.table_weights)[:, :1].to(hidden.dtype)

        context = self.context(images, Windows(images.segments, batch.tower_keys, batch.tower_key_index))
        hidden, *tapped = encode(self.encoder, hidden, context, self.taps)
        (hidden,) = encode(self.global_encoder, self.output_norm(hidden) + self.output_tiles(tile), context)
        return torch.cat([hidden, torch.stack(tapped, dim=2).flatten(1)], dim=1)
