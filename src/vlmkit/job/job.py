"""A checked config with all that follows from it."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from vlmkit.config.layout import Layout
from vlmkit.config.schema import Config
from vlmkit.job.sources import part_sources
from vlmkit.models.family import Architecture
from vlmkit.runs.run import Run
from vlmkit.weights.adapters import Adapter
from vlmkit.weights.table import Weight


class Task(StrEnum):
    TRAIN = "train"
    EVAL = "eval"
    VERIFY = "verify"


@dataclass(frozen=True)
class Job:
    task: Task
    config: Config
    architecture: Architecture
    layout: Layout
    frozen: frozenset[str]  # Keys of the weight table.
    adapters: tuple[Adapter, ...] = ()
    awaits_data: bool = False  # Whether some keys are a guess, until the sizes of the samples are known.

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The architecture's table, then the adapters' matrices."""
        added = {weight.key: weight for adapter in self.adapters for weight in (adapter.a, adapter.b)}
        return self.architecture.weights | added

    @cached_property
    def borrowed(self) -> frozenset[str]:
        """The weights that LoRA's checkpoints leave with their sources. Those that began fresh have no such home."""
        sources = part_sources(self.config.model)
        return frozenset(key for key in self.frozen if self.adapters and self.weights[key].part in sources)

    @property
    def run(self) -> Run:
        return Run(Path(str(self.config.run.dir)))

    @property
    def trainable_parameters(self) -> int:
        return sum(weight.size for key, weight in self.weights.items() if key not in self.frozen)
