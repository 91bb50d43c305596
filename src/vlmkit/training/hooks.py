"""What a script adds to a training run. Imports no torch, as the backend must be chosen before Megatron loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from vlmkit.engine.steps import StepFunctions


@dataclass(frozen=True)
class Hooks:
    callbacks: "Sequence[Callback]"
    functions: dict[str, Callable[..., Any]]  # By their names in StepFunctions.

    def step_functions(self) -> "StepFunctions":
        from vlmkit.engine.steps import StepFunctions

        return StepFunctions(**self.functions)
