"""Llama 4's vision tower: tiles with a class token each, then the pixel shuffle and the adapter."""

import torch
import torch.nn.functional as F

from vlmkit.data.batch import PackedBatch
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.layers import GeluMLP
from vlmkit.nn.towers.patches import PatchEncoder, encode
from vlmkit.parallel.sequence import gather_shards
from vlmkit.specs.stack import Stack


class Llama4Encoder(PatchEncoder):
    def __init__(
        self, shape: Stack, options: BuildOptions, patch_values: int, side: int, merge: int, adapter: int, drops: bool
    ) -> None:
        """A tile has `side` x `side` patches. `drops` is whether its class token gives no image token."""
        super().__init__(shape, options, patch_values, table_rows=side**2 + 1, bias=False)
        self.side, self.merge, self.drop_class_token = side, merge, drops
        self.class_embedding = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))
        self.input_norm = self.build_norm()
        self.encoder = self.build_encoder(shape)
        self.output_norm = self.build_norm()
        self.adapter = GeluMLP(self.config, options, (shape.hidden * merge**2, adapter, adapter), bias=False)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Return [this rank's share of the image tokens, adapter width]."""
        images = batch.images
        is_class_token = self.shard(images.table_rows) == self.side**2
        hidden = self.input_norm(self.embed(images) + is_class_token * self.class_embedding)
        (hidden,) = encode(self.encoder, hidden, self.context(images))
        return F.gelu(self.adapter.rows(self._pixel_shuffle(self.output_norm(hidden), images.features)))

    def _pixel_shuffle(self, hidden: torch.Tensor, features: int) -> torch.Tensor:
        """Join each 2 x 2 block of patches. A class token that is kept fills a block of its own, after the tile's."""
        side, merge, device = self.side, self.merge, hidden.device
        blocks = torch.arange(side**2, device=device).view(side // merge, merge, side // merge, merge)
        sources = blocks.transpose(1, 2).reshape(-1, merge**2)
        if not self.drop_class_token:
            sources = F.pad(sources, (0, 0, 0, 1), value=side**2)
        tile_starts = torch.arange(features // len(sources), device=device) * (side**2 + 1)
        sources = (tile_starts.view(-1, 1, 1) + sources).flatten(0, 1)
        shards = self.options.grid.layout.sequence_shards
        sources = F.pad(sources, (0, 0, 0, -features % shards if features else shards))
        patches = gather_shards(hidden, self.options.grid).index_select(0, self.shard(sources).flatten())
        return patches.view(-1, merge**2 * hidden.shape[1])
