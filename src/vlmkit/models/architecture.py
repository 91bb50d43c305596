"""A model as four parts: a tower, a projector, a decoder and a prompt format. Imports no torch."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlmkit.base.errors import InputError
from vlmkit.models.projectors import Projector
from vlmkit.models.prompts.formats import PromptFormat
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.tower import Tower
from vlmkit.specs.stack import Block, Decoder
from vlmkit.weights.table import Names, Weight

if TYPE_CHECKING:
    from vlmkit.data.encoding.task_encoder import ChatTaskEncoder


@dataclass(frozen=True)
class Architecture(ABC):
    """A family's reading of one config. A family is a subclass, which `register_family` makes known."""

    model_types: ClassVar[tuple[str, ...]]
    title: ClassVar[str]
    prompt_format: ClassVar[PromptFormat]
    # Globs over published tensors that the model has no place for. An export copies them from the decoder's source.
    carried_globs: ClassVar[tuple[str, ...]] = ()
    in_transformers_4: ClassVar[bool] = True  # Whether an export is spelled so that 4.57 reads it too.
    # By section: settings that turn off what needs the family's other part, when its tower or decoder joins another.
    when_lent: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    tower: Tower
    projector: Projector
    decoder: Decoder
    image_token_id: int
    extension: str | None = None  # A feature of this config that transformers' model of the family lacks.
    carried_parameters: int = 0  # Of the carried tensors, those that transformers' model holds.

    def __post_init__(self) -> None:
        if not isinstance(self.tower, needed := self.prompt_format.tower):
            raise InputError(f"the prompt format of {self.title} cuts images for a {needed.__name__}; use its tower's")

    @classmethod
    @abstractmethod
    def read(cls, settings: Settings) -> Self: ...

    @abstractmethod
    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the changes to `config` that make it small and keep each of its features."""

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the changes that leave `config` few layers, experts and tokens, and every width as it is."""
        text = {"num_hidden_layers": sizes.layers, "vocab_size": sizes.text_settings()["vocab_size"]}
        return {"text_config": text, "vision_config": {"num_hidden_layers": 2}}

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Return a config whose tower is another model's, with the projector's widths made to fit."""
        return config

    @classmethod
    def around_text_model(cls, config: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the family's config, less its tower, that computes what a model without vision does, if one can."""
        return None

    def lent_projector(self) -> tuple[Projector, PromptFormat]:
        """Return the projector, with its tower, and the prompt format that put images into another decoder's text."""
        return self.projector, self.prompt_format

    def transformers_name(self, published: str) -> str:
        """Return what transformers calls a published tensor once it has loaded it."""
        return published

    def respelled(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return an export's config with what transformers 4 and the serving engines need of this family."""
        return config

    def without_carried(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config of an export that has none of the `carried` tensors, as after a fresh start."""
        return config

    def serving_warnings(self) -> Iterator[str]:
        """Where other programs cannot run an export of this config rightly."""
        return iter(())

    @classmethod
    def ships(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    @property
    def beyond_transformers(self) -> str | None:
        """What transformers' model lacks to run this one, if anything."""
        if not self.ships():  # Only then is the slow import needed.
            from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as known

            if unknown := [name for name in self.model_types if name not in known]:
                return f"support for model_type {' or '.join(unknown)}"
        return self.extension

    def task_encoder_class(self) -> "type[ChatTaskEncoder]":
        return pkgutil.resolve_name(self.prompt_format.task_encoder)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """In the order of use."""
        return (*self.tower.blocks(), Block("projector", tuple(self.projector.weights())), *self.decoder.blocks())

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The weight table, by key."""
        return {weight.key: weight for block in self.blocks for weight in block.weights}

    @cached_property
    def carried(self) -> Names:
        """What `carried_globs` match, less the weights of the table."""
        own = (name for weight in self.weights.values() for name in (*weight.published, *weight.aliases))
        return Names(self.carried_globs, frozenset(own))

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values() if not weight.buffer)
