"""A family of existing parts: SmolVLM's SigLIP tower and prompt format, one linear, and Qwen3's decoder.

pip install examples/siglip_qwen3
vlmkit train recipe=examples/siglip_qwen3/recipe.yaml
"""

from collections.abc import Mapping
from typing import Any, Self

from vlmkit import Architecture
from vlmkit.models.decoders import read_qwen3
from vlmkit.models.projectors import LinearProjector
from vlmkit.models.prompts.formats import SMOLVLM
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.siglip import read_siglip, small_siglip
from vlmkit.specs.stack import DecoderNames


class SiglipQwen3(Architecture):
    model_types = ("siglip_qwen3",)
    title = "SigLIP with Qwen3"
    prompt_format = SMOLVLM

    @classmethod
    def read(cls, settings: Settings) -> Self:
        """Each part is told the module under which an export publishes its tensors."""
        tower = read_siglip(settings, "model.vision_model")
        tied = settings.flag("tie_word_embeddings", False)
        decoder = read_qwen3(settings.section("text_config"), DecoderNames("model.text_model"), tied)
        projector = LinearProjector("model.connector.modality_projection.proj", tower, decoder.hidden)
        return cls(tower, projector, decoder, settings.size("image_token_id"))

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        """For `scale=tiny` and `vlmkit verify`."""
        return {"text_config": sizes.text_settings(), "vision_config": small_siglip(self.tower, sizes)}
