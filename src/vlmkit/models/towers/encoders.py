"""The towers' modules, each built from its description beside this file."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.data.batch import InlineTileBatch, PackedBatch, TileBatch
from vlmkit.models.towers.contrastive import NaFlexTower, SquareTower
from vlmkit.models.towers.gemma4 import Gemma4Tower
from vlmkit.models.towers.llama4 import Llama4Tower
from vlmkit.models.towers.mllama import MllamaTower
from vlmkit.models.towers.qwen3_vl import Qwen3VLTower
from vlmkit.models.towers.siglip import SiglipTower
from vlmkit.nn.attention import Windows
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.builders import tower_config
from vlmkit.nn.elementwise import rms_norm
from vlmkit.nn.layers import GeluMLP
from vlmkit.nn.rotary import Rotation
from vlmkit.nn.sandwich import unscaling
from vlmkit.nn.tower import PatchEncoder, encode
from vlmkit.parallel.sequence import take, tower_shards


class SiglipEncoder(PatchEncoder):
    def __init__(self, tower: SiglipTower, options: BuildOptions) -> None:
        super().__init__(tower.encoder, options, tower.patch_values, table_rows=tower.grid**2, bias=True)
        self.merge = tower.merge
        self.encoder = self.build_encoder(tower.encoder)
        self.output_norm = self.build_norm()

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """The task encoder has put each square's patches next to each other, so the pixel shuffle is a reshape."""
        (hidden,) = encode(self.encoder, self.embed(batch.images), self.context(batch.images))
        return self.output_norm(hidden).reshape(-1, self.shape.hidden * self.merge**2)


class SquareEncoder(PatchEncoder):
    def __init__(self, tower: SquareTower, options: BuildOptions) -> None:
        super().__init__(tower.encoder, options, tower.patch_values, tower.length, bias=not tower.class_token)
        self.tower = tower
        if tower.class_token:
            self.class_embedding = torch.nn.Parameter(torch.empty(self.shape.hidden, dtype=options.dtype))
            self.input_norm = self.build_norm()
        self.encoder = self.build_encoder(tower.encoder)
        self.output_norm = self.build_norm()  # Unused.

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        images, hidden = batch.images, self.embed(batch.images)
        if not self.tower.class_token:
            return encode(self.encoder, hidden, self.context(images))[0]
        hidden = self.input_norm(hidden + (self.shard(images.table_rows) == 0) * self.class_embedding)
        (hidden,) = encode(self.encoder, hidden, self.context(images))
        features = torch.arange(images.features, device=hidden.device).unsqueeze(1)
        return self.pick(hidden, features + features // self.tower.grid**2 + 1)


class NaFlexEncoder(PatchEncoder):
    def __init__(self, tower: NaFlexTower, options: BuildOptions) -> None:
        super().__init__(tower.encoder, options, tower.patch_values, table_rows=tower.grid**2, bias=True)
        self.encoder = self.build_encoder(tower.encoder)
        self.output_norm = self.build_norm()  # Unused.

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        images = batch.images
        by_pixel = self.shard(images.pixels).unflatten(1, (3, -1)).mT.flatten(1)
        of_rows, of_columns = self.shard(images.table_weights).chunk(2, dim=1)
        positions = (of_rows.unsqueeze(2) * of_columns.unsqueeze(1)).flatten(1) @ self.position_table.float()
        hidden = self.patch_embedding(by_pixel) + positions.to(by_pixel.dtype)
        return encode(self.encoder, hidden, self.context(images))[0]


class RowsMLP(GeluMLP):
    def forward(self, rows: torch.Tensor, **_: Any) -> torch.Tensor:  # type: ignore[override]
        return super().forward(rows.unsqueeze(1))[0].squeeze(1)


class Qwen3VLEncoder(PatchEncoder):
    def __init__(self, tower: Qwen3VLTower, options: BuildOptions) -> None:
        super().__init__(tower.encoder, options, tower.patch_values, table_rows=tower.position_grid**2, bias=True)
        self.taps = tower.deepstack_layers
        self.encoder = self.build_encoder(tower.encoder)

    def forward(self, batch: PackedBatch) -> list[torch.Tensor]:
        """Return the last layer's [own patches, width], then each DeepStack layer's."""
        return encode(self.encoder, self.embed(batch.images), self.context(batch.images), self.taps)


class PatchMerger(MegatronModule):
    """Joins the patches of each square, which the processor has put next to each other."""

    def __init__(self, config: TransformerConfig, options: BuildOptions, widths: tuple[int, int], normed: int) -> None:
        """`widths` is of a square's patches together, and of the output. `normed` is the norm's."""
        super().__init__(config)
        self.width = widths[0]
        self.norm = torch.nn.LayerNorm(normed, config.layernorm_epsilon, dtype=options.dtype)
        self.mlp = GeluMLP(config, options, (self.width, *widths), bias=True)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.mlp.rows(self.norm(patches.reshape(-1, len(self.norm.weight))).view(-1, self.width))


class PatchMergers(MegatronModule):
    def __init__(self, tower: Qwen3VLTower, options: BuildOptions, width: int) -> None:
        super().__init__(tower_config(tower.encoder, options))
        widths = tower.output_width, width
        self.merger = PatchMerger(self.config, options, widths, normed=tower.encoder.hidden)
        for level in range(len(tower.deepstack_layers)):
            self.add_module(f"deepstack_{level}", PatchMerger(self.config, options, widths, normed=widths[0]))

    def forward(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([merger(output) for merger, output in zip(self.children(), outputs, strict=True)], dim=1)


class Llama4Encoder(PatchEncoder):
    def __init__(self, tower: Llama4Tower, options: BuildOptions) -> None:
        shape, adapter = tower.encoder, tower.adapter_width
        super().__init__(shape, options, tower.patch_values, table_rows=tower.grid**2 + 1, bias=False)
        self.side, self.merge, self.drop_class_token = tower.grid, tower.merge, tower.drop_class_token
        self.class_embedding = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))
        self.input_norm = self.build_norm()
        self.encoder = self.build_encoder(shape)
        self.output_norm = self.build_norm()
        self.adapter = GeluMLP(self.config, options, (shape.hidden * tower.merge**2, adapter, adapter), bias=False)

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
        return self.pick(hidden, (tile_starts.view(-1, 1, 1) + sources).flatten(0, 1))


class Gemma4Encoder(PatchEncoder):
    def __init__(self, tower: Gemma4Tower, options: BuildOptions) -> None:
        shape = tower.encoder
        super().__init__(shape, options, tower.patch_values, table_rows=2 * tower.positions, bias=False)
        self.merge, self.standardized = tower.merge, tower.standardized
        self.encoder = self.build_encoder(shape)
        if tower.standardized:
            self.std_bias = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))
            self.std_scale = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """The task encoder has put each square's patches next to each other. Its matrix takes channels last."""
        images, shape, context = batch.images, self.shape, self.context(batch.images)
        pixels = self.shard(images.pixels).unflatten(1, (3, -1)).mT.flatten(1)
        hidden = self.patch_embedding(pixels) + F.embedding(self.shard(images.table_rows), self.position_table).sum(1)
        assert context.rotation
        rotation = unscaling(context.rotation, shape.head_dim)
        own = (take(each, tower_shards(self.options.grid), self.options.grid) for each in (rotation.cos, rotation.sin))
        cos, sin = (each.unflatten(-1, (2, -1)) for each in own)
        (hidden,) = encode(self.encoder, hidden, replace(context, rotation=Rotation(cos, sin, False)))
        pooled = hidden.unflatten(0, (-1, self.merge**2)).mean(dim=1, dtype=torch.float32) * shape.hidden**0.5
        if self.standardized:
            pooled = (pooled - self.std_bias) * self.std_scale
        return rms_norm(pooled, None, shape.norm.eps).to(hidden.dtype)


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
    def __init__(self, tower: MllamaTower, options: BuildOptions) -> None:
        shape, tiles, tile_tokens, aspect_ratios = tower.encoder, tower.tiles, tower.tile_tokens, tower.aspect_ratios
        super().__init__(shape, options, tower.patch_values, tile_tokens, bias=False)
        self.tile_tokens, self.taps = tile_tokens, tower.tapped_layers
        self.class_embedding = torch.nn.Parameter(torch.empty(shape.hidden, dtype=options.dtype))
        self.input_tiles = GatedTable(aspect_ratios, tiles, shape.hidden, options.dtype)
        self.tile_positions = GatedTable(aspect_ratios, tiles * tile_tokens, shape.hidden, options.dtype)
        self.input_norm = self.build_norm()
        self.encoder = self.build_encoder(shape)
        self.output_norm = self.build_norm()
        self.output_tiles = GatedTable(aspect_ratios, tiles, shape.hidden, options.dtype)
        self.global_encoder = self.build_encoder(tower.global_encoder)

    def forward(self, batch: TileBatch) -> torch.Tensor:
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


class InlineMllamaEncoder(MllamaEncoder):
    def forward(self, batch: TileBatch) -> torch.Tensor:
        assert isinstance(batch, InlineTileBatch)
        return self.pick(super().forward(batch), batch.real_tokens.unsqueeze(1))
