"""What the planner assumes of the devices and the data. None of it changes what a run computes."""

from dataclasses import dataclass

from vlmkit.config.sections.limits import at_least


@dataclass
class PlanConfig:
    gpu: str | None = None
    row_tokens: int | None = at_least(1, None)
    sample_tokens: int | None = at_least(1, None)
    image_share: float | None = at_least(0, None)
    supervised_share: float = at_least(0, 0.25)
