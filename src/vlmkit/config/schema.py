"""The whole config. docs/configuration.md says what each key does."""

from dataclasses import dataclass, field
from typing import Any

from vlmkit.config.sections.data import DataConfig
from vlmkit.config.sections.evaluation import EvalConfig
from vlmkit.config.sections.launcher import ClusterConfig, LauncherConfig, RunConfig
from vlmkit.config.sections.limits import one_of
from vlmkit.config.sections.model import FreezeConfig, ModelConfig
from vlmkit.config.sections.parallel import ParallelConfig
from vlmkit.config.sections.peft import PeftConfig
from vlmkit.config.sections.plan import PlanConfig
from vlmkit.config.sections.training import CheckpointConfig, OptimConfig, TrainConfig

CONFIG_FORMAT = 1


@dataclass
class Config:
    name: str = ""
    resolved_format: int | None = None  # Set in a run's config.yaml, where `scale` has already been applied.
    choose: list[str] = field(default_factory=list)  # Keys whose values are left to vlmkit.
    chosen: list[str] = field(default_factory=list)  # Those that it has settled.
    scale: str = one_of("full", "full", "tiny")
    profile: bool = False
    sized_for: ClusterConfig = field(default_factory=ClusterConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    freeze: FreezeConfig = field(default_factory=FreezeConfig)
    peft: PeftConfig = field(default_factory=PeftConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    loggers: dict[str, Any] = field(default_factory=dict)  # By a name: a `_target_` and its arguments.
    callbacks: dict[str, Any] = field(default_factory=dict)  # In the same form.
    objective: dict[str, Any] = field(default_factory=dict)  # One `_target_`. Empty is supervised tuning.
    plan: PlanConfig = field(default_factory=PlanConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    run: RunConfig = field(default_factory=RunConfig)

    @property
    def has_recipe(self) -> bool:
        """Without one, a job is sized for the machine that it meets."""
        return "sized_for.devices" not in (*self.choose, *self.chosen)
