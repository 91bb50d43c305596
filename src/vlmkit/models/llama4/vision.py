"""Llama 4's vision tower: tiles with a class token each, then the pixel shuffle and the adapter."""

import torch
import torch.nn.functional as F

from vlmkit.data.batch import Patches
from vlmkit.models.llama4.config import Llama4Architecture
from vlmkit.nn.layers import GeluMLP
from vlmkit.nn.settings import BuildOptions
from vlmkit.nn.tower import PatchTower, encode
from vlmkit.parallel.sequence import gather_shards


class Llama4Tower(PatchTower):
    def __init__(self, architecture: Llama4Architecture, options: BuildOptions) -> None:
        shape, adapter = architecture.tower, architecture.adapter_width
        super().__init__(shape, options, 3 * shape.patch**2, table_rows=architecture.grid**2 + 1, bias=False)
        self.architecture = architecture
        self.class_embedding = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))
        self.input_norm = torch.nn.LayerNorm(shape.hidden, shape.eps, dtype=options.dtype)
        self.encoder = self.build_encoder()
        self.output_norm = torch.nn.LayerNorm(shape.hidden, shape.eps, dtype=options.dtype)
        widths = (shape.hidden * shape.merge**2, adapter, adapter)
        self.adapter = GeluMLP(self.config, options.backend, options.grid.tower, widths, bias=False)

    def forward(self, images: Patches) -> torch.Tensor:
        """Return [this rank's share of the image tokens, adapter width]."""
        is_class_token = self.shard(images.table_rows) == self.architecture.grid**2
        hidden = self.input_norm(self.embed(images) + is_class_token * self.class_embedding)
        (hidden,) = encode(self.encoder, hidden, self.context(images))
        return F.gelu(self.adapter.rows(self._pixel_shuffle(self.output_norm(hidden), images.features)))

    def _pixel_shuffle(self, hidden: torch.Tensor, features: int) -> torch.Tensor:
        """Join each 2 x 2 block of patches. A class token that is kept fills a block of its own, after the tile's."""
        side, merge, device = self.architecture.grid, self.shape.merge, hidden.device
        blocks = torch.arange(side**2, device=device).view(side // merge, merge, side // merge, merge)
        sources = blocks.transpose(1, 2).reshape(-1, merge**2)
        if not self.architecture.drop_class_token:
            sources = F.pad(sources, (0, 0, 0, 1), value=side**2)
        tile_starts = torch.arange(features // len(sources), device=device) * (side**2 + 1)
        sources = (tile_starts.view(-1, 1, 1) + sources).flatten(0, 1)
        shards = self.options.grid.layout.sequence_shards
        sources = F.pad(sources, (0, 0, 0, -features % shards if features else shards))
        patches = gather_shards(hidden, self.options.grid).index_select(0, self.shard(sources).flatten())
        return patches.view(-1, merge**2 * hidden.shape[1])
