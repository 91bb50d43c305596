"""The SigLIP tower."""

import torch

from vlmkit.data.batch import PackedBatch
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.towers.patches import PatchEncoder, encode
from vlmkit.specs.stack import Stack


class SiglipEncoder(PatchEncoder):
    def __init__(self, shape: Stack, options: BuildOptions, patch_values: int, grid: int, merge: int) -> None:
        super().__init__(shape, options, patch_values, table_rows=grid**2, bias=True)
        self.merge = merge
        self.encoder = self.build_encoder(shape)
        self.output_norm = self.build_norm()

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """The task encoder has put each square's patches next to each other, so the pixel shuffle is a reshape."""
        (hidden,) = encode(self.encoder, self.embed(batch.images), self.context(batch.images))
        return self.output_norm(hidden).reshape(-1, self.shape.hidden * self.merge**2)
