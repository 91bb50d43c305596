"""Qwen3-VL's projector: a norm and an MLP for the tower's output, and another for each DeepStack level."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlmkit.models.projectors.projector import Projector
from vlmkit.models.towers.qwen3_vl import Qwen3VLTower
from vlmkit.specs.sublayer import linear, under
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    import torch

    from vlmkit.nn.backend import BuildOptions


@dataclass(frozen=True)
class Mergers(Projector):
    tower: Qwen3VLTower

    def weights(self) -> Iterator[Weight]:
        """The first normalises each patch, and the others each square of patches."""
        yield from self._merger("merger", "merger", self.tower.encoder.hidden)
        for level in range(len(self.tower.deepstack_layers)):
            yield from self._merger(f"deepstack_{level}", f"deepstack_merger_list.{level}", self.tower.output_width)

    def _merger(self, key: str, published: str, norm_width: int) -> tuple[Weight, ...]:
        merged, encoder = self.tower.output_width, self.tower.encoder
        weights = (
            *encoder.norm.weights("norm.", "norm", norm_width),
            *linear("mlp.linear_fc1", ["linear_fc1"], (merged, merged), "fc1", encoder.init_std, bias=True),
            *linear("mlp.linear_fc2", ["linear_fc2"], (self.width, merged), "fc2", encoder.init_std, bias=True),
        )
        return under(f"projector.{key}", f"{self.published}.{published}", weights, "projector")

    def build(self, options: "BuildOptions") -> "torch.nn.Module":
        from vlmkit.nn.towers.qwen3_vl import PatchMergers

        tower = self.tower
        return PatchMergers(tower.encoder, options, (tower.output_width, self.width), len(tower.deepstack_layers))

    def split_sizes(self) -> list[tuple[str, int]]:
        return [("merger channels", self.tower.output_width)]
