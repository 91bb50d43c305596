"""The SigLIP tower: patches with learned positions, no class token, and a final norm."""

import torch

from vlmkit.data.batch import Patches
from vlmkit.nn.settings import BuildOptions
from vlmkit.nn.tower import PatchTower, encode
from vlmkit.specs.shapes import TowerShape


class SiglipTower(PatchTower):
    def __init__(self, shape: TowerShape, positions: int, options: BuildOptions) -> None:
        super().__init__(shape, options, 3 * shape.patch**2, table_rows=positions, bias=True)
        self.encoder = self.build_encoder()
        self.output_norm = torch.nn.LayerNorm(shape.hidden, shape.eps, dtype=options.dtype)

    def forward(self, images: Patches) -> torch.Tensor:
        """Return [own patches, width]."""
        (hidden,) = encode(self.encoder, self.embed(images), self.context(images))
        return self.output_norm(hidden)
