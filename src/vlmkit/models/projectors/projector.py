"""What every projector states about itself, and the one that is a single linear layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vlmkit.models.towers.tower import Tower
from vlmkit.specs.sublayer import linear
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
        import torch

        return torch.nn.Linear(self.tower.output_width, self.width, self.bias, dtype=options.dtype)
