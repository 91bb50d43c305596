"""Qwen3-VL's vision tower, and the mergers that turn its outputs into image tokens."""

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.data.batch import PackedBatch
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.layers import GeluMLP
from vlmkit.nn.settings import tower_config
from vlmkit.nn.towers.patches import PatchEncoder, encode
from vlmkit.specs.stack import Stack


class Qwen3VLEncoder(PatchEncoder):
    def __init__(
        self, shape: Stack, options: BuildOptions, patch_values: int, grid: int, taps: tuple[int, ...]
    ) -> None:
        super().__init__(shape, options, patch_values, table_rows=grid**2, bias=True)
        self.taps = taps
        self.encoder = self.build_encoder(shape)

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
    def __init__(self, tower: Stack, options: BuildOptions, widths: tuple[int, int], levels: int) -> None:
        super().__init__(tower_config(tower, options))
        self.merger = PatchMerger(self.config, options, widths, normed=tower.hidden)
        for level in range(levels):
            self.add_module(f"deepstack_{level}", PatchMerger(self.config, options, widths, normed=widths[0]))

    def forward(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([merger(output) for merger, output in zip(self.children(), outputs, strict=True)], dim=1)
