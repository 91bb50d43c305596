"""Llama 4 Omni: Scout, Maverick and shapes of our own."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from vlmkit.config.keys import merged
from vlmkit.models.architecture import Architecture
from vlmkit.models.decoders import read_llama4
from vlmkit.models.families.llama4_text import text_config
from vlmkit.models.projectors import LinearProjector
from vlmkit.models.prompts.formats import LLAMA4
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.llama4 import read_llama4_tower
from vlmkit.specs.stack import DecoderNames

_DECODER = DecoderNames("language_model.model", "language_model.lm_head")
_CONTEXT = 131072  # transformers' default.


class Llama4Architecture(Architecture):
    model_types = ("llama4",)
    title = "Llama 4 Omni"
    prompt_format = LLAMA4

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require(is_causal=True)
        tower = read_llama4_tower(settings.section("vision_config"), "vision_model")
        decoder = read_llama4(settings.section("text_config"), _DECODER)
        projector = LinearProjector("multi_modal_projector.linear_1", tower, decoder.hidden)
        token = settings.size(settings.spelling("image_token_index", "image_token_id"), 200092)
        extension = None if tower.drop_class_token else "class token among its image tokens"
        return cls(tower, projector, decoder, token, extension)

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        decoder, layers = self.decoder, range(sizes.layers)
        text = {
            "num_local_experts": sizes.experts,
            "moe_layers": [layer for layer in layers if layer % decoder.layers in decoder.expert_layers],
            "no_rope_layers": [int(decoder.attentions[layer % decoder.layers].rotary) for layer in layers],
            "layer_types": None,
        }
        return merged(super().shallow_settings(sizes, config), {"text_config": text})

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text = sizes.text_settings() | {
            "intermediate_size_mlp": 2 * sizes.ffn,
            "attention_chunk_size": self.decoder.chunk and 32,
            "floor_scale": 16,
        }
        width, adapter = 16 * sizes.tower_heads, 24 * sizes.tower_heads
        vision = {
            "hidden_size": width,
            "num_attention_heads": sizes.tower_heads,
            "intermediate_size": width * self.tower.merge**2,
            "image_size": 2 * self.tower.merge * self.tower.patch,
        } | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), adapter)
        return merged(self.shallow_settings(sizes, config), {"text_config": text, "vision_config": vision})

    @classmethod
    def around_text_model(cls, config: Mapping[str, Any]) -> dict[str, Any] | None:
        if config.get("model_type") != "llama":
            return None
        text = text_config(Settings(config))
        return {"model_type": "llama4", "tie_word_embeddings": text["tie_word_embeddings"], "text_config": text}

    def respelled(self, config: dict[str, Any]) -> dict[str, Any]:
        text = dict(config["text_config"])
        if step := self._expert_layer_step():
            text["interleave_moe_layer_step"] = step
        if not self.decoder.chunk:  # Version 4 needs a size. With a chunk of the whole context, nothing is cut off.
            text["attention_chunk_size"] = text.get("max_position_embeddings") or _CONTEXT
            text["layer_types"] = ["full_attention"] * self.decoder.layers
        return config | {"text_config": text}

    def serving_warnings(self) -> Iterator[str]:
        if not self._expert_layer_step():
            yield "vLLM and SGLang need evenly spaced layers of experts, so they cannot load this model"
        if any(each.rotary != (number % 4 != 3) for number, each in enumerate(self.decoder.attentions)):
            yield "SGLang leaves the rotary out of every fourth layer, so it would run this model wrongly"
        if self.decoder.rotary.scaling and self.decoder.rotary.scaling.kind == "yarn":
            yield "Llama 4 has no YaRN under transformers 4, so this model needs version 5"

    def _expert_layer_step(self) -> int | None:
        """Return n if just every nth layer has experts. The engines go by that, and not by `moe_layers`."""
        layers, with_experts = self.decoder.layers, self.decoder.expert_layers
        step = min(with_experts, default=layers) + 1
        return step if with_experts == list(range(step - 1, layers, step)) else None
