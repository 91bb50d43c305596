"""Qwen3-VL's settings, as transformers names them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlmkit.models.family import Architecture, SmallSizes
from vlmkit.models.qwen3_vl.costs import Costs
from vlmkit.models.qwen3_vl.weights import qwen3_vl_weights
from vlmkit.models.settings import Settings, attention_heads, head_size, rotary_scaling, rotary_settings, tower_width
from vlmkit.specs.shapes import DecoderShape, Experts, Rotary, TowerShape
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    from vlmkit.models.qwen3_vl.inputs import Qwen3VLTaskEncoder
    from vlmkit.models.qwen3_vl.model import Qwen3VLModel


@dataclass(frozen=True)
class Qwen3VLArchitecture(Architecture):
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    title = "Qwen3-VL"
    idle_keys: ClassVar = {}
    token_settings: ClassVar = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }

    frames_per_patch: int
    position_grid: int  # Entries along one side of the learned position table.
    deepstack_layers: tuple[int, ...]

    @property
    def beyond_transformers(self) -> str | None:
        return "shared expert" if self.decoder.experts and self.decoder.experts.shared_ffn else None

    @classmethod
    def read(cls, settings: Settings) -> Self:
        text, vision = settings.section("text_config"), settings.section("vision_config")
        tower = _read_tower(vision)
        taps = vision.whole_numbers("deepstack_visual_indexes", [8, 16, 24])
        if taps != sorted(set(taps)) or any(tap >= tower.layers for tap in taps):
            vision.refuse("deepstack_visual_indexes", f"must rise and stay below the depth, {tower.layers}")
        tied = _is_tied(settings, text)
        decoder = _read_decoder(text, settings.get("model_type") == "qwen3_vl_moe", tied, len(taps))
        if len(taps) > decoder.layers:
            vision.refuse("deepstack_visual_indexes", f"has more entries than the {decoder.layers} decoder layers")
        vision.require(out_hidden_size=decoder.hidden)
        positions = vision.size("num_position_embeddings", 2304)
        if math.isqrt(positions) ** 2 != positions:
            vision.refuse("num_position_embeddings", "must be a square number")
        return cls(
            decoder=decoder,
            tower=tower,
            image_token_id=settings.size("image_token_id", 151655),
            frames_per_patch=vision.size("temporal_patch_size", 2),
            position_grid=math.isqrt(positions),
            deepstack_layers=tuple(taps),
        )

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        original, tower = Settings(config).section("text_config"), Settings(config).section("vision_config")
        rotary = "rope_scaling" if original.get("rope_scaling") else "rope_parameters"
        text: dict[str, Any] = {**sizes.text_settings(), rotary: {"mrope_section": [8, 4, 4]}}
        if experts := self.decoder.experts:
            # transformers tells an expert matrix's orientation by its shape, and loads a square one wrongly.
            widths = (halves * sizes.ffn // 2 for halves in (1, 3, 5))
            width = next(width for width in widths if text["hidden_size"] not in (width, 2 * width))
            text |= {
                original.spelling("num_experts", "num_local_experts"): sizes.experts,
                "num_experts_per_tok": min(experts.top_k, 2),
                "moe_intermediate_size": width,
            }
            if experts.shared_ffn:
                text["shared_expert_intermediate_size"] = sizes.ffn
        levels = min(len(self.deepstack_layers), sizes.layers)
        vision = {
            tower.spelling("depth", "num_hidden_layers"): levels + 1,
            "hidden_size": 8 * sizes.tower_heads,
            tower.spelling("num_heads", "num_attention_heads"): sizes.tower_heads,
            "intermediate_size": 24 * sizes.tower_heads,
            "out_hidden_size": text["hidden_size"],
            "num_position_embeddings": 36,
            "deepstack_visual_indexes": list(range(levels)),
        }
        return {"text_config": text, "vision_config": vision}

    def list_weights(self) -> Iterator[Weight]:
        return qwen3_vl_weights(self.decoder, self.tower, self.frames_per_patch, self.position_grid)

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The dense and the MoE models have one tower under two type names."""
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        width = _decoder_width(Settings(config).section("text_config"), config["model_type"] == "qwen3_vl_moe")
        return config | {"vision_config": vision | {"out_hidden_size": width}}

    def tower_split_sizes(self) -> dict[str, int]:
        return {"merger channels": self.tower.hidden * self.tower.merge**2}

    def costs_class(self) -> type[Costs]:
        return Costs

    def model_class(self) -> "type[Qwen3VLModel]":
        from vlmkit.models.qwen3_vl.model import Qwen3VLModel

        return Qwen3VLModel

    def task_encoder_class(self) -> "type[Qwen3VLTaskEncoder]":
        from vlmkit.models.qwen3_vl.inputs import Qwen3VLTaskEncoder

        return Qwen3VLTaskEncoder


def _is_tied(settings: Settings, text: Settings) -> bool:
    """transformers heeds only the outer setting: its MoE text config says true whatever the model does."""
    if settings.has("tie_word_embeddings") or settings.has("transformers_version"):
        return settings.flag("tie_word_embeddings", False)
    return settings.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))  # A recipe may use either.


def _decoder_width(text: Settings, moe: bool) -> int:
    return text.size("hidden_size", 2048 if moe else 4096)


def _read_decoder(text: Settings, moe: bool, tied: bool, deepstack_levels: int) -> DecoderShape:
    text.require(hidden_act="silu", attention_bias=False, attention_dropout=0.0)
    layers, hidden = text.size("num_hidden_layers", 24 if moe else 32), _decoder_width(text, moe)
    heads, kv_heads = attention_heads(text, heads=16 if moe else 32, kv_heads=16 if moe else 32)
    head_dim = head_size(text, hidden // heads if moe else 128)
    rotary, theta = rotary_settings(text, default_theta=5e5)
    sections = rotary.whole_numbers("mrope_section", [24, 20, 20])
    if len(sections) != 3 or sum(sections) != head_dim // 2:
        rotary.refuse("mrope_section", f"must be three numbers that add up to half the head size, {head_dim // 2}")
    return DecoderShape(
        vocab=text.size("vocab_size", 151936),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=text.size("intermediate_size", 5632 if moe else 22016),
        eps=text.number("rms_norm_eps", 1e-6),
        init_std=text.number("initializer_range", 0.02),
        tied=tied,
        rotary=Rotary(theta, adjacent_pairs=False, scaling=rotary_scaling(rotary), sections=tuple(sections)),
        qk_norm="learned",
        experts=_read_experts(text, layers) if moe else None,
        deepstack_levels=deepstack_levels,
    )


def _read_experts(text: Settings, layers: int) -> Experts | None:
    step, dense = text.size("decoder_sparse_step", 1), text.whole_numbers("mlp_only_layers", [])
    count, top_k = text.size(text.spelling("num_experts", "num_local_experts"), 60), text.size("num_experts_per_tok", 4)
    if top_k > count:
        text.refuse("num_experts_per_tok", f"is more than the {count} experts")
    # Not in transformers' Qwen3-VL: the gated shared expert of Qwen's other MoE models, under the same names.
    shared = "shared_expert_intermediate_size"
    shared_ffn = text.size(shared) if text.get(shared) else None
    experts = Experts(
        count=count,
        top_k=top_k,
        ffn=text.size("moe_intermediate_size", 1408),
        layers=frozenset(range(step - 1, layers, step)) - set(dense),
        score="softmax",
        scale_input=False,
        router_loss=text.number("router_aux_loss_coef", 0.001),
        shared_ffn=shared_ffn,
        shared_gate=shared_ffn is not None,
    )
    return experts if experts.layers else None


def _read_tower(vision: Settings) -> TowerShape:
    vision.require(hidden_act="gelu_pytorch_tanh", in_channels=3, is_causal=False)
    rotary, theta = rotary_settings(vision, default_theta=1e4)
    if rotary.get("rope_type") != "default":  # Which a tower takes as axial.
        rotary.require(rope_type="axial")
    heads = vision.size(vision.spelling("num_heads", "num_attention_heads"), 16)
    hidden = tower_width(vision, heads, 1152)
    vision.require(head_dim=hidden // heads)
    return TowerShape(
        layers=vision.size(vision.spelling("depth", "num_hidden_layers"), 27),
        hidden=hidden,
        heads=heads,
        ffn=vision.size("intermediate_size", 4304),
        eps=1e-6,
        init_std=vision.number("initializer_range", 0.02),
        tanh_gelu=True,
        rotary=Rotary(theta, adjacent_pairs=False),
        patch=vision.size("patch_size", 16),
        merge=vision.size("spatial_merge_size", 2),
    )
