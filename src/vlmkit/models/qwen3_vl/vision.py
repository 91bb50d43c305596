"""Qwen3-VL's vision tower, and the mergers that turn its outputs into image tokens."""

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig

from vlmkit.data.batch import Patches
from vlmkit.models.qwen3_vl.config import Qwen3VLArchitecture
from vlmkit.nn.layers import GeluMLP
from vlmkit.nn.settings import BuildOptions
from vlmkit.nn.tower import PatchTower, encode


class Qwen3VLTower(PatchTower):
    def __init__(self, architecture: Qwen3VLArchitecture, options: BuildOptions) -> None:
        # The published Conv3d has a stride equal to its kernel, so it is a linear layer on flat patches.
        patch_values = 3 * architecture.frames_per_patch * architecture.tower.patch**2
        super().__init__(architecture.tower, options, patch_values, architecture.position_grid**2, bias=True)
        self.deepstack_layers = architecture.deepstack_layers
        self.encoder = self.build_encoder()

    def forward(self, images: Patches) -> list[torch.Tensor]:
        """Return the last layer's [own patches, width], then each DeepStack layer's."""
        return encode(self.encoder, self.embed(images), self.context(images), self.deepstack_layers)


class Merger(MegatronModule):
    """Joins the patches of each block, which the processor has put next to each other."""

    def __init__(
        self, config: TransformerConfig, architecture: Qwen3VLArchitecture, options: BuildOptions, norm_blocks: bool
    ) -> None:
        super().__init__(config)
        tower = architecture.tower
        self.block_width = tower.hidden * tower.merge**2
        self.norm = torch.nn.LayerNorm(
            self.block_width if norm_blocks else tower.hidden, tower.eps, dtype=options.dtype
        )
        widths = (self.block_width, self.block_width, architecture.decoder.hidden)
        self.mlp = GeluMLP(config, options.backend, options.grid.tower, widths, bias=True)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.mlp.rows(self.norm(patches.reshape(-1, len(self.norm.weight))).view(-1, self.block_width))


class Qwen3VLProjector(MegatronModule):
    def __init__(self, config: TransformerConfig, architecture: Qwen3VLArchitecture, options: BuildOptions) -> None:
        super().__init__(config)
        self.merger = Merger(config, architecture, options, norm_blocks=False)
        for level in range(len(architecture.deepstack_layers)):
            self.add_module(f"deepstack_{level}", Merger(config, architecture, options, norm_blocks=True))

    def forward(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack([merger(output) for merger, output in zip(self.children(), outputs, strict=True)], dim=1)
