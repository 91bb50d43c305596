"""What transformers makes of a config: its model, with no weights. It knows the names and shapes that peft goes by."""

import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from vlmkit.base.errors import RunError, one_line
from vlmkit.models.architecture import Architecture
from vlmkit.weights.mapping import published_shapes
from vlmkit.weights.table import StackedExperts, Weight


class Outline:
    def __init__(self, config: dict[str, Any], architecture: Architecture) -> None:
        """Raises unless its tensors are the architecture's, which also checks a model that is too large to run here."""
        self._architecture = architecture
        self._experts = [each for each in architecture.weights.values() if isinstance(each.packing, StackedExperts)]
        try:
            with torch.device("meta"):
                self.model: Any = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
        except Exception as error:  # Its validators raise many kinds.
            raise RunError(f"transformers refuses the run's model.architecture: {one_line(error)}") from None
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()}
        # One of a layer's two expert matrices may be square, but never both, so all are judged together.
        self.holds_experts_as_we_do = all(self._shapes.get(self.name(each)) == each.shape for each in self._experts)
        if not architecture.beyond_transformers:
            self._check()

    def name(self, weight: Weight) -> str:
        return self._architecture.transformers_name(weight.published[0])

    @property
    def misreads_published_experts(self) -> bool:
        """It transposes a published matrix only if the shape is wrong, which a square one's never is."""
        return self.holds_experts_as_we_do and any(each.shape[1] == each.shape[2] for each in self._experts)

    def _check(self) -> None:
        ours: dict[str, Any] = {}
        for weight in self._architecture.weights.values():
            as_we_do = self.holds_experts_as_we_do and isinstance(weight.packing, StackedExperts)
            shapes = [weight.shape] if as_we_do else published_shapes(weight)
            ours |= dict(zip(map(self._architecture.transformers_name, weight.published), shapes, strict=True))
        for name in ours | self._shapes:
            if ours.get(name) != self._shapes.get(name):
                raise RunError(
                    f"transformers reads the config otherwise than vlmkit: its {name} has the shape "
                    f"{self._shapes.get(name)}, and ours {ours.get(name)}. Try the version in the run's manifest.json"
                )
