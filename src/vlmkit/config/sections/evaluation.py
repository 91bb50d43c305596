"""What validation measures beside the loss."""

from dataclasses import dataclass


@dataclass
class EvalConfig:
    generate: bool = False
