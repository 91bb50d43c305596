"""Qwen3.5 and 3.6, dense and mixture-of-experts: Qwen3-VL's tower without DeepStack, on a decoder of delta nets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from vlmkit.config.keys import merged
from vlmkit.models.architecture import Architecture
from vlmkit.models.decoders import qwen3_width, read_decoder, read_qwen_experts, read_sections
from vlmkit.models.families.qwen3_vl import is_tied
from vlmkit.models.projectors import Mergers
from vlmkit.models.prompts.formats import QWEN3_VL
from vlmkit.models.settings import Settings, SmallSizes, attention_heads, head_size, rotary_settings
from vlmkit.models.towers.qwen3_vl import read_qwen3_vl_tower, small_qwen3_vl_tower
from vlmkit.specs.delta_net import DeltaNet
from vlmkit.specs.layers import Attention, Experts, Mlp, gated_names
from vlmkit.specs.stack import Decoder, DecoderNames, Layer

_MOE = "qwen3_5_moe"
_LINEAR, _FULL = "linear_attention", "full_attention"


class Qwen3_5Architecture(Architecture):
    model_types = ("qwen3_5", _MOE)
    title = "Qwen3.5"
    prompt_format = QWEN3_VL
    in_transformers_4 = False
    carried_globs = ("mtp.*",)  # The draft layer, for speculative decoding.

    @classmethod
    def read(cls, settings: Settings) -> Self:
        text, vision = settings.section("text_config"), settings.section("vision_config")
        tower, names = (
            read_qwen3_vl_tower(vision, "model.visual", deepstack=False),
            DecoderNames("model.language_model"),
        )
        decoder = read_qwen3_5(text, names, is_tied(settings, text), settings.get("model_type") == _MOE)
        vision.require(out_hidden_size=decoder.hidden)
        projector = Mergers("model.visual", tower, decoder.hidden)
        return cls(tower, projector, decoder, settings.size("image_token_id", 248056))

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text, tower = super().shallow_settings(sizes, config)["text_config"], Settings(config).section("vision_config")
        text["full_attention_interval"] = min(4, sizes.layers)
        if self.decoder.experts:
            text["num_experts"] = sizes.experts
        return {"text_config": text, "vision_config": {tower.spelling("depth", "num_hidden_layers"): 2}}

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        rotary = "rope_scaling" if Settings(config).section("text_config").get("rope_scaling") else "rope_parameters"
        text: dict[str, Any] = sizes.text_settings() | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        text |= {"linear_num_key_heads": 2 * sizes.kv_heads, "linear_num_value_heads": 4 * sizes.kv_heads}
        text["rms_norm_eps"] = 1e-4  # Less lets a delta net's norm of a near-zero output magnify fp32's rounding.
        text[rotary] = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
        if experts := self.decoder.experts:
            text |= {"num_experts_per_tok": min(experts.top_k, 2), "moe_intermediate_size": sizes.ffn // 2}
            text["shared_expert_intermediate_size"] = text.pop("intermediate_size")
        vision = small_qwen3_vl_tower(Settings(config).section("vision_config"), sizes, text["hidden_size"])
        return merged(self.shallow_settings(sizes, config), {"text_config": text, "vision_config": vision})

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The dense and the MoE models have one tower under two type names."""
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        width = qwen3_width(Settings(config).section("text_config"), config["model_type"] == _MOE)
        return config | {"vision_config": vision | {"out_hidden_size": width}}

    def without_carried(self, config: dict[str, Any]) -> dict[str, Any]:
        return merged(config, {"text_config": {"mtp_num_hidden_layers": 0}})


def read_qwen3_5(text: Settings, names: DecoderNames, tied: bool, moe: bool = False) -> Decoder:
    text.require(hidden_act="silu", attention_bias=False, attention_dropout=0.0)
    layers, size = text.size("num_hidden_layers", 40 if moe else 32), head_size(text, 256)
    attention = Attention(*attention_heads(text, 16, 2 if moe else 4), size, qk_norm="learned", gated=True)
    mixers = {_FULL: attention, _LINEAR: _read_delta_net(text)}
    mlp = _read_experts(text) if moe else Mlp(text.size("intermediate_size", 12288), "silu", True, gated_names("mlp"))
    stack = (Layer(mixers[kind], mlp) for kind in _layer_types(text, layers))
    decoder = read_decoder(text, names, stack, qwen3_width(text, moe), vocab=248320, eps=1e-6, theta=1e4, partial=True)
    rotary, _ = rotary_settings(text, default_theta=1e4)
    holder = rotary if rotary.has("partial_rotary_factor") else text
    channels = int(size * holder.number("partial_rotary_factor", 0.25))
    if channels % 2 or not 0 < channels <= size:
        holder.refuse("partial_rotary_factor", f"must leave an even number of the head's {size} channels")
    turning = replace(decoder.rotary, channels=channels, sections=read_sections(rotary, [11, 11, 10], channels // 2))
    return replace(decoder, tied=tied, norm=decoder.norm._replace(zero_centered=True), rotary=turning)


def _layer_types(text: Settings, layers: int) -> list[str]:
    if (kinds := text.get("layer_types")) is None:
        if (step := text.size("full_attention_interval", 4)) > layers:
            text.refuse("full_attention_interval", f"leaves none of the {layers} layers to attend")
        return [_LINEAR if number % step else _FULL for number in range(1, layers + 1)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_LINEAR, _FULL) for kind in kinds):
        text.refuse("layer_types", f"needs {_LINEAR} or {_FULL} for each of the {layers} layers, or null")
    if _FULL not in kinds:
        text.refuse("layer_types", f"needs a layer of {_FULL}")
    return kinds


def _read_delta_net(text: Settings) -> DeltaNet:
    text.require(number_of_conv_states=1)
    heads, value_heads = text.size("linear_num_key_heads", 16), text.size("linear_num_value_heads", 32)
    if value_heads % heads:
        text.refuse("linear_num_key_heads", f"does not divide the {value_heads} value heads")
    sizes = text.size("linear_key_head_dim", 128), text.size("linear_value_head_dim", 128)
    return DeltaNet(heads, value_heads, *sizes, taps=text.size("linear_conv_kernel_dim", 4))


def _read_experts(text: Settings) -> Experts:
    experts = read_qwen_experts(text, text.size("num_experts", 256), top_k=8, ffn=512)
    return replace(
        experts, shared_ffn=text.size("shared_expert_intermediate_size", 512), shared_gate=True, transposed=False
    )
