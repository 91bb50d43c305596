"""Qwen3-VL, dense and mixture-of-experts."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from vlmkit.config.keys import merged
from vlmkit.models.architecture import Architecture
from vlmkit.models.decoders import qwen3_width, read_qwen3_vl
from vlmkit.models.projectors import Mergers
from vlmkit.models.prompts.formats import QWEN3_VL
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.qwen3_vl import read_qwen3_vl_tower, small_qwen3_vl_tower
from vlmkit.specs.stack import DecoderNames

_MOE = "qwen3_vl_moe"


class Qwen3VLArchitecture(Architecture):
    model_types = ("qwen3_vl", _MOE)
    title = "Qwen3-VL"
    prompt_format = QWEN3_VL
    when_lent: ClassVar = {"vision_config": {"deepstack_visual_indexes": []}}

    @classmethod
    def read(cls, settings: Settings) -> Self:
        text, vision = settings.section("text_config"), settings.section("vision_config")
        tower, names = read_qwen3_vl_tower(vision, "model.visual"), DecoderNames("model.language_model")
        levels = len(tower.deepstack_layers)
        decoder = read_qwen3_vl(text, names, is_tied(settings, text), settings.get("model_type") == _MOE, levels)
        if levels > decoder.layers:
            vision.refuse("deepstack_visual_indexes", f"has more entries than the {decoder.layers} decoder layers")
        vision.require(out_hidden_size=decoder.hidden)
        projector, token = Mergers("model.visual", tower, decoder.hidden), settings.size("image_token_id", 151655)
        extension = "shared expert" if decoder.experts and decoder.experts.shared_ffn else None
        return cls(tower, projector, decoder, token, extension)

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        original, tower = Settings(config).section("text_config"), Settings(config).section("vision_config")
        text, levels = super().shallow_settings(sizes, config)["text_config"], self.decoder.deepstack_levels
        if self.decoder.experts:
            text[original.spelling("num_experts", "num_local_experts")] = sizes.experts
        taps = list(range(min(levels, sizes.layers)))
        vision = {tower.spelling("depth", "num_hidden_layers"): len(taps) + 1, "deepstack_visual_indexes": taps}
        return {"text_config": text, "vision_config": vision}

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        original, tower = Settings(config).section("text_config"), Settings(config).section("vision_config")
        rotary = "rope_scaling" if original.get("rope_scaling") else "rope_parameters"
        text: dict[str, Any] = {**sizes.text_settings(), rotary: {"mrope_section": [8, 4, 4]}}
        if experts := self.decoder.experts:
            # transformers tells an expert matrix's orientation by its shape, and loads a square one wrongly.
            widths = (halves * sizes.ffn // 2 for halves in (1, 3, 5))
            width = next(width for width in widths if text["hidden_size"] not in (width, 2 * width))
            text |= {"num_experts_per_tok": min(experts.top_k, 2), "moe_intermediate_size": width}
            if experts.shared_ffn:
                text["shared_expert_intermediate_size"] = sizes.ffn
        vision = small_qwen3_vl_tower(tower, sizes, text["hidden_size"])
        return merged(self.shallow_settings(sizes, config), {"text_config": text, "vision_config": vision})

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The dense and the MoE models have one tower under two type names."""
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        width = qwen3_width(Settings(config).section("text_config"), config["model_type"] == _MOE)
        return config | {"vision_config": vision | {"out_hidden_size": width}}

    def respelled(self, config: dict[str, Any]) -> dict[str, Any]:
        text = dict(config["text_config"])
        if config["model_type"] == _MOE and "num_local_experts" in text:
            text.setdefault("num_experts", text.pop("num_local_experts"))
        return config | {"text_config": text}


def is_tied(settings: Settings, text: Settings) -> bool:
    """transformers heeds only the outer setting: its MoE text config says true whatever the model does."""
    if settings.has("tie_word_embeddings") or settings.has("transformers_version"):
        return settings.flag("tie_word_embeddings", False)
    return settings.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))  # A recipe may use either.
