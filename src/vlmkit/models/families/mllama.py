"""Llama 3.2 Vision, which transformers calls mllama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from vlmkit.config.keys import merged
from vlmkit.models.architecture import Architecture
from vlmkit.models.decoders import read_mllama
from vlmkit.models.projectors import LinearProjector, Projector
from vlmkit.models.prompts.formats import INLINE_MLLAMA, MLLAMA, PromptFormat
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.mllama import InlineMllamaTower, read_mllama_tower
from vlmkit.specs.stack import DecoderNames

_DECODER = DecoderNames("language_model.model", "language_model.lm_head")


class MllamaArchitecture(Architecture):
    model_types = ("mllama",)
    title = "Llama 3.2 Vision"
    prompt_format = MLLAMA

    @classmethod
    def read(cls, settings: Settings) -> Self:
        tower = read_mllama_tower(settings.section("vision_config"), "vision_model")
        decoder = read_mllama(settings.section("text_config"), _DECODER)
        projector = LinearProjector("multi_modal_projector", tower, decoder.hidden, bias=True)
        token = settings.size(settings.spelling("image_token_index", "image_token_id"), 128256)
        return cls(tower, projector, decoder, token)

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text = {"cross_attention_layers": list(range(1, sizes.layers, 2))}
        vision = {
            "num_global_layers": 1,
            "intermediate_layers_indices": [0, 1],
            "vision_output_dim": 3 * self.tower.encoder.hidden,
        }
        return merged(super().shallow_settings(sizes, config), {"text_config": text, "vision_config": vision})

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text = sizes.text_settings()
        del text["head_dim"]
        text["hidden_size"] = 16 * text["num_attention_heads"]
        width, original = 8 * sizes.tower_heads, Settings(config).section("vision_config")
        vision = {
            "hidden_size": width,
            original.spelling("attention_heads", "num_attention_heads"): sizes.tower_heads,
            "intermediate_size": 3 * width,
            "image_size": 3 * self.tower.patch,
            "vision_output_dim": 3 * width,
        }
        return merged(self.shallow_settings(sizes, config), {"text_config": text, "vision_config": vision})

    def lent_projector(self) -> tuple[Projector, PromptFormat]:
        return replace(self.projector, tower=InlineMllamaTower(**vars(self.tower))), INLINE_MLLAMA

    def transformers_name(self, published: str) -> str:
        if published.startswith("language_model.lm_head"):
            return published.removeprefix("language_model.")
        return "model." + published.replace("language_model.model.", "language_model.")

    def respelled(self, config: dict[str, Any]) -> dict[str, Any]:
        text = config["text_config"]
        return config | {"text_config": text | {"rope_scaling": text.get("rope_scaling") or {"rope_type": "default"}}}
