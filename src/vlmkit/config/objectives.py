"""The keys of the built-in objectives, which `objective.method` names. docs/objectives.md says what each does."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from vlmkit.base.errors import InputError, alternatives, suggestion
from vlmkit.config.keys import check_field
from vlmkit.config.schema import Config, at_least, one_of

DPO_LOSSES = ("sigmoid", "hinge", "ipo", "bco_pair", "sft")


@dataclass(frozen=True)
class Wanted:
    """What an objective needs of each sample."""

    kind: Literal["chats", "pairs", "prompts"] = "chats"
    needs_answer: bool = True
    room: int = 0  # Tokens that the model will add to it.


CHATS = Wanted()


@dataclass
class PostTrainingKeys:
    source_key: ClassVar[str] = "reference"  # The one that names a second model.
    rate_factor: ClassVar[float] = 0.1  # Of the rate that would be chosen for supervised tuning.
    figures: ClassVar[tuple[str, ...]] = ()  # Of a validation, besides the loss. The first is its headline.

    @property
    def wanted(self) -> Wanted:
        raise NotImplementedError

    @property
    def source(self) -> str | None:
        return getattr(self, self.source_key)


@dataclass
class DpoKeys(PostTrainingKeys):
    figures = ("ranked_rightly", "reward_accuracy", "reward_margin")

    beta: float = at_least(1e-6, 0.1)
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])
    loss_weights: list[float] | None = None
    reference: str | None = None

    def __post_init__(self) -> None:
        if unknown := [name for name in self.loss_type if name not in DPO_LOSSES] if self.loss_type else ["[]"]:
            raise InputError(f"objective.loss_type={unknown[0]} is not known; use {alternatives(DPO_LOSSES)}")
        _check_weights("loss_weights", self.loss_weights, "loss_type", self.loss_type)

    @property
    def wanted(self) -> Wanted:
        return Wanted("pairs")


@dataclass
class DistillKeys(PostTrainingKeys):
    source_key, rate_factor = "teacher", 1.0

    teacher: str | None = None
    beta: float = at_least(0, 1.0)
    temperature: float = at_least(0.001, 1.0)
    on_policy: float = at_least(0, 0.0)
    max_completion_length: int = at_least(1, 512)

    def __post_init__(self) -> None:
        for name in ("beta", "on_policy"):
            if getattr(self, name) > 1:
                raise InputError(f"objective.{name}={getattr(self, name)} must be from 0 to 1")

    @property
    def wanted(self) -> Wanted:
        if self.on_policy == 1:
            return Wanted("prompts", needs_answer=False, room=self.max_completion_length)
        return Wanted(room=self.max_completion_length if self.on_policy else 0)


@dataclass
class GrpoKeys(PostTrainingKeys):
    figures = ("reward",)

    rewards: list[str] = field(default_factory=list)
    reward_weights: list[float] | None = None
    num_generations: int = at_least(2, 8)
    max_completion_length: int = at_least(1, 512)
    temperature: float = at_least(0.001, 1.0)
    epsilon: float = at_least(0, 0.2)
    beta: float = at_least(0, 0.0)
    loss_type: str = one_of("dapo", "dapo", "grpo", "dr_grpo")
    importance_sampling_level: str = one_of("token", "token", "sequence")
    reference: str | None = None

    def __post_init__(self) -> None:
        _check_weights("reward_weights", self.reward_weights, "rewards", self.rewards)

    @property
    def wanted(self) -> Wanted:
        """The built-in scorers judge by the sample's own answer."""
        needs_answer = any("." not in target for target in self.rewards)
        return Wanted("prompts", needs_answer, self.num_generations * self.max_completion_length)


METHODS: dict[str, type[PostTrainingKeys]] = {"dpo": DpoKeys, "distill": DistillKeys, "grpo": GrpoKeys}


def method_of(config: Config) -> str | None:
    """None for supervised tuning, and for a user's own class."""
    return None if "_target_" in config.objective else config.objective.get("method")


def objective_keys(config: Config) -> PostTrainingKeys | None:
    if (method := method_of(config)) is None:
        return None
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(f"objective.method={method} is not known; use objective={alternatives(['sft', *METHODS])}")
    fields, given = {each.name: each for each in dataclasses.fields(METHODS[method])}, dict[str, Any]()
    for name, value in config.objective.items():
        if name == "method":
            continue
        if name not in fields:
            raise InputError(f"objective={method} has no key objective.{name}; {suggestion(name, list(fields))}")
        given[name] = [value] if isinstance(value, str) and fields[name].type == list[str] else value
        check_field(f"objective.{name}", fields[name], given[name])
    return METHODS[method](**given)


def wanted_by(config: Config) -> Wanted:
    return keys.wanted if (keys := objective_keys(config)) else CHATS


def _check_weights(key: str, weights: list[float] | None, of: str, names: list[str]) -> None:
    if weights is not None and (len(weights) != len(names) or not all(map(math.isfinite, weights))):
        raise InputError(f"objective.{key}={weights} must have one number for each of objective.{of}={names}")
