"""What the engine asks of an objective. A user's module imports it before the backend is chosen, so no Megatron."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vlmkit.config.schema import Config
from vlmkit.config.targets import named_class, starting
from vlmkit.data.batch import PackedBatch
from vlmkit.nn.loss_sum import Loss

if TYPE_CHECKING:
    from vlmkit.nn.loss import Head

_DEFAULT = {"_target_": "vlmkit.objectives.supervised.Supervised"}


class Objective(ABC):
    """A step's loss is the sum of its scores over the sum of its counts, across micro-batches and ranks."""

    def prepare(self, batches: Sequence[PackedBatch]) -> Sequence[PackedBatch]:
        """Return the micro-batches to run, from this rank's share of a step's samples. All ranks need as many."""
        return batches

    @abstractmethod
    def count(self, batch: PackedBatch) -> float:
        """Return what this micro-batch, which is still on the host, adds to the step's divisor."""

    @abstractmethod
    def score(self, head: "Head", batch: PackedBatch) -> Loss:
        """Return the sum over the head's tokens. Only the last pipeline stage is asked."""


def build_objective(config: Config) -> Objective:
    kind, arguments = named_class("objective", config.objective or _DEFAULT, Objective, "my_module.MyObjective")  # type: ignore[type-abstract]
    with starting("objective", "leave it out for supervised tuning"):
        return kind(**arguments)
