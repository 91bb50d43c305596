"""The replaceable parts of a step. A user's module imports this before the backend is chosen, so no Megatron."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from vlmkit.config.objectives import objective_keys
from vlmkit.config.schema import Config
from vlmkit.config.targets import named_class, starting
from vlmkit.data.batch import PackedBatch

if TYPE_CHECKING:
    from vlmkit.nn.loss import Head

_DEFAULT = {"_target_": "vlmkit.objectives.supervised.Supervised"}
ModelTransform = Callable[[torch.nn.Module], None]


class Loss(NamedTuple):
    total: torch.Tensor  # A sum over this context rank's supervised tokens, which the engine divides.


class Objective(ABC):
    """A step's loss is the sum of its scores over the sum of its counts, across micro-batches and ranks."""

    def prepare(self, batches: Sequence[PackedBatch]) -> Sequence[PackedBatch]:
        """Return the micro-batches to run, from this rank's share of a step's samples. All ranks need as many.

        Here and in `count`, their images are still outlines, with no pixels.
        """
        return batches

    @abstractmethod
    def count(self, batch: PackedBatch) -> float:
        """Return what this micro-batch, which is still on the host, adds to the step's divisor."""

    @abstractmethod
    def score(self, head: "Head", batch: PackedBatch) -> Loss:
        """Return the sum over the head's tokens. Only the last pipeline stage is asked."""


def build_objective(config: Config) -> Objective:
    if keys := objective_keys(config):
        method = config.objective["method"]
        return pkgutil.resolve_name(f"vlmkit.objectives.{method}:{method.title()}")(keys)
    kind, arguments = named_class("objective", config.objective or _DEFAULT, Objective, "my_module.MyObjective")  # type: ignore[type-abstract]
    with starting("objective", "leave it out for supervised tuning"):
        return kind(**arguments)


def default_forward_step(model: torch.nn.Module, batch: PackedBatch) -> Loss | torch.Tensor:
    """The last pipeline chunk returns a Loss that is a sum over tokens; the others return their message."""
    return model(batch)


@dataclass(frozen=True)
class StepFunctions:
    data_step: Callable[[PackedBatch, torch.device], PackedBatch] = PackedBatch.to
    forward_step: Callable[[torch.nn.Module, PackedBatch], Loss | torch.Tensor] = default_forward_step
    # Changes each chunk in place, after its weights are loaded and frozen and before DDP and the optimizer see it.
    model_transform: ModelTransform | None = None

    @property
    def may_read_pixels(self) -> bool:
        """A user's own steps get all of a micro-batch's images, on every rank."""
        return (self.data_step, self.forward_step) != (PackedBatch.to, default_forward_step)
