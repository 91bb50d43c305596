"""What is trained."""

from dataclasses import dataclass, field
from typing import Any

from vlmkit.config.sections.limits import at_least, one_of


@dataclass
class ModelConfig:
    pretrained: str | None = None
    revision: str | None = None  # A hub branch, tag or commit of `pretrained`. Once resolved, the commit.
    revision_name: str | None = None  # Recorded: the branch or tag that `revision` was resolved from.
    commits: dict[str, Any] | None = None  # Recorded: the commit of each hub id among the sources.
    language_from: str | None = None
    vision_from: str | None = None
    projector_from: str | None = None
    processor: str | None = None
    architecture: dict[str, Any] | None = None  # In the form of a Hugging Face config.json.
    overrides: dict[str, Any] | None = None
    backend: str = one_of("auto", "auto", "torch", "te")
    router_loss: float | None = at_least(0, None)
    capacity_factor: float | None = at_least(0.01, None)
    pad_to_capacity: bool = False


@dataclass
class FreezeConfig:
    language: bool = False
    vision: bool = False
    projector: bool = False
    patterns: list[str] = field(default_factory=list)
    except_patterns: list[str] = field(default_factory=list)
