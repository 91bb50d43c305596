"""Adapters that train in place of the weights."""

from dataclasses import dataclass, field

from vlmkit.config.sections.limits import at_least, one_of

ALL_LINEAR = "all-linear"


@dataclass
class PeftConfig:
    method: str = one_of("none", "none", "lora")
    rank: int = at_least(1, 16)
    alpha: float = at_least(0.001, 32.0)
    dropout: float = at_least(0, 0.0)
    targets: list[str] = field(default_factory=lambda: [ALL_LINEAR])
    modules_to_save: list[str] = field(default_factory=list)
