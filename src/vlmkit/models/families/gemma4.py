"""Gemma 4: the E sizes, the dense model and the one with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from vlmkit.config.keys import merged
from vlmkit.models.architecture import Architecture
from vlmkit.models.families.gemma4_text import GLOBAL, SLIDING, read_gemma4
from vlmkit.models.projectors import LinearProjector
from vlmkit.models.prompts.formats import GEMMA4
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.gemma4 import read_gemma4_tower, small_gemma4_tower
from vlmkit.specs.sandwich import SandwichDecoder
from vlmkit.specs.stack import DecoderNames


class Gemma4Architecture(Architecture):
    model_types = ("gemma4",)
    title = "Gemma 4"
    prompt_format = GEMMA4
    in_transformers_4 = False
    # Layers that reuse keys are published with their own, which nothing reads.
    carried_globs = ("model.audio_tower.*", "model.embed_audio.*", "model.language_model.layers.*.self_attn.[kv]_*")
    # Another prompt format may put two images side by side, where they would be taken for one.
    when_lent: ClassVar = {"text_config": {"use_bidirectional_attention": None}}

    decoder: SandwichDecoder

    @classmethod
    def read(cls, settings: Settings) -> Self:
        if not settings.has("vision_config"):
            settings.refuse("vision_config", "leaves the model without a tower")
        settings.require(is_causal=True)
        tower = read_gemma4_tower(settings.section("vision_config"), "model.vision_tower")
        tied, names = settings.flag("tie_word_embeddings", True), DecoderNames("model.language_model")
        decoder = read_gemma4(settings.section("text_config"), names, tied)
        projector = LinearProjector("model.embed_vision.embedding_projection", tower, decoder.hidden)
        audio = _audio_parameters(settings, decoder.hidden)
        return cls(tower, projector, decoder, settings.size("image_token_id", 258880), carried_parameters=audio)

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        """Sliding and global layers take turns, and two of them make the keys that the rest share."""
        decoder, last = self.decoder, self.decoder.stack[-1].mixer
        layers = max(sizes.layers, 4 if decoder.reuses_keys else 2)
        kinds = [SLIDING if (layers - layer) % 2 == 0 else GLOBAL for layer in range(layers)]
        text = {
            "num_hidden_layers": layers,
            "layer_types": kinds,
            "num_kv_shared_layers": layers // 2 if decoder.reuses_keys else 0,
            "vocab_size_per_layer_input": sizes.text_settings()["vocab_size"],
            "global_head_dim": last.head_dim,
            "num_global_key_value_heads": last.kv_heads,
        }
        if decoder.experts:
            text["num_experts"] = sizes.experts
        vision = {"head_dim": self.tower.encoder.head_dim}
        changes = {"text_config": text, "vision_config": vision, "audio_config": None}
        return merged(super().shallow_settings(sizes, config), changes)

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        shallow, text = self.shallow_settings(sizes, config), dict[str, Any](sizes.text_settings())
        text |= {"global_head_dim": 64, "num_global_key_value_heads": 1, "sliding_window": 24}
        text["num_hidden_layers"] = shallow["text_config"]["num_hidden_layers"]
        if self.decoder.layer_inputs:
            text["hidden_size_per_layer_input"] = 16
        if experts := self.decoder.experts:
            text |= {"top_k_experts": min(experts.top_k, 2), "moe_intermediate_size": 3 * sizes.ffn // 4}
        return merged(shallow, {"text_config": text, "vision_config": small_gemma4_tower(sizes)})

    def without_carried(self, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"audio_config": None}


def _audio_parameters(settings: Settings, decoder_width: int) -> int:
    """Of the conformer and its projector, which are only counted."""
    if settings.get("audio_config") is None:
        return 0
    audio = settings.section("audio_config")
    width, output = audio.size("hidden_size", 1024), audio.size("output_proj_dims", 1536)
    if len(channels := audio.whole_numbers("subsampling_conv_channels", [128, 32])) != 2:
        audio.refuse("subsampling_conv_channels", "must be two numbers")
    first, second = channels
    subsampling = 10 * first + (9 * first + 1) * second + first // 4 * second * width
    vectors = (9 + audio.size("conv_kernel_size", 5)) * width + width // audio.size("num_attention_heads", 8)
    layers = audio.size("num_hidden_layers", 12) * (24 * width**2 + vectors)
    return subsampling + layers + (width + 1 + decoder_width) * output
