"""What a family supplies if a model without vision can be its language part."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import Weight


class TextModels(ABC):
    model_types: ClassVar[tuple[str, ...]]

    @abstractmethod
    def extend_tokenizer(self, tokenizer: Any) -> str:
        """Make a transformers tokenizer and its chat template take images, and return what changed, in words."""

    @abstractmethod
    def family_config(self, config: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
        """Return the family's config, less its `vision_config`, that computes the same. The tokenizer is extended."""

    @abstractmethod
    def weights(self, folder: Path, config: Mapping[str, Any], table: Mapping[str, Weight]) -> StoredWeights:
        """`config` is the folder's own, and `table` the language part of the family's."""
