"""What lies between a tower and a decoder: its weights, and how its module is built."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vlmkit.models.towers.qwen3_vl import Qwen3VLTower
from vlmkit.models.towers.tower import Tower
from vlmkit.specs.layers import linear, under
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    import torch

    from vlmkit.nn.backend import BuildOptions


@dataclass(frozen=True)
class Projector(ABC):
    published: str  # The module in which the family keeps it.
    tower: Tower
    width: int  # The decoder's.

    @abstractmethod
    def weights(self) -> Iterator[Weight]:
        """In the order of use."""

    @abstractmethod
    def build(self, options: "BuildOptions") -> "torch.nn.Module":
        """Return a module from the tower's output to [features, (1 + DeepStack levels) x width]."""

    def split_sizes(self) -> list[tuple[str, int]]:
        """The sizes that `encoder_tp` must divide, each with what a message calls it."""
        return []


@dataclass(frozen=True)
class LinearProjector(Projector):
    bias: bool = False

    def weights(self) -> Iterator[Weight]:
        shape, std = (self.width, self.tower.output_width), self.tower.encoder.init_std
        weights = linear("projector", [self.published], shape, "projector", std, bias=self.bias, split=False)
        return (replace(weight, part="projector") for weight in weights)

    def build(self, options: "BuildOptions") -> "torch.nn.Module":
        from vlmkit.nn.linear import PlainLinear

        return PlainLinear(self.tower.output_width, self.width, self.bias, dtype=options.dtype)


@dataclass(frozen=True)
class MlpProjector(Projector):
    """LLaVA's: two linears of the decoder's width, with an exact GELU between."""

    bias: bool = True

    def weights(self) -> Iterator[Weight]:
        inputs, width, std = self.tower.output_width, self.width, self.tower.encoder.init_std
        weights = (
            *linear("linear_fc1", ["linear_1"], (width, inputs), "fc1", std, bias=self.bias),
            *linear("linear_fc2", ["linear_2"], (width, width), "fc2", std, bias=self.bias),
        )
        return iter(under("projector", self.published, weights, "projector"))

    def build(self, options: "BuildOptions") -> "torch.nn.Module":
        from vlmkit.models.towers.encoders import RowsMLP
        from vlmkit.nn.builders import tower_config

        widths = self.tower.output_width, self.width, self.width
        return RowsMLP(tower_config(self.tower.encoder, options), options, widths, self.bias)

    def split_sizes(self) -> list[tuple[str, int]]:
        return [("projector channels", self.width)]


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
        from vlmkit.models.towers.encoders import PatchMergers

        return PatchMergers(self.tower, options, self.width)

    def split_sizes(self) -> list[tuple[str, int]]:
        return [("merger channels", self.tower.output_width)]
