"""What validation measures beside the loss."""

from dataclasses import dataclass

from vlmkit.config.sections.limits import at_least


@dataclass
class EvalConfig:
    generate: bool = False
    samples: int = at_least(0, 8)  # Answered for the report, at each validation of a training run.
    sample_tokens: int = at_least(1, 64)
