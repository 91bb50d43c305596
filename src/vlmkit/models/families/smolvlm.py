"""SmolVLM: a SigLIP tower, one linear and a Llama decoder."""

from collections.abc import Mapping
from typing import Any, Self

from vlmkit.models.architecture import Architecture
from vlmkit.models.decoders import read_llama
from vlmkit.models.projectors import LinearProjector
from vlmkit.models.prompts.formats import SMOLVLM
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.siglip import read_siglip, small_siglip
from vlmkit.specs.stack import DecoderNames


class SmolVLMArchitecture(Architecture):
    model_types = ("idefics3", "smolvlm")
    title = "SmolVLM"
    prompt_format = SMOLVLM

    @classmethod
    def read(cls, settings: Settings) -> Self:
        tower, tied = read_siglip(settings, "model.vision_model"), settings.flag("tie_word_embeddings", False)
        decoder = read_llama(settings.section("text_config"), DecoderNames("model.text_model"), tied)
        projector = LinearProjector("model.connector.modality_projection.proj", tower, decoder.hidden)
        return cls(tower, projector, decoder, settings.size("image_token_id", 128257))

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text = sizes.text_settings()
        text["vocab_size"] += 1  # As in the published models, tensor ranks do not divide it.
        text["hidden_size"] = 16 * text["num_attention_heads"]
        return {"text_config": text, "vision_config": small_siglip(self.tower, sizes)}

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Both model types have one tower, under two type names."""
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        return config | {"vision_config": vision}

    @classmethod
    def around_text_model(cls, config: Mapping[str, Any]) -> dict[str, Any] | None:
        if config.get("model_type") != "llama":
            return None
        text = {name: value for name, value in config.items() if name != "architectures"}
        return {
            "model_type": "idefics3",
            "tie_word_embeddings": bool(text.get("tie_word_embeddings")),
            "text_config": text,
        }
