"""Llama 4's settings, as transformers names them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlmkit.models.family import Architecture, SmallSizes
from vlmkit.models.llama4.costs import Costs
from vlmkit.models.llama4.weights import llama4_weights
from vlmkit.models.settings import Settings, attention_heads, head_size, rotary_scaling, rotary_settings, tower_width
from vlmkit.specs.shapes import DecoderShape, Experts, Rotary, Temperature, TowerShape
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    from vlmkit.models.llama4.inputs import Llama4TaskEncoder
    from vlmkit.models.llama4.model import Llama4OmniModel
    from vlmkit.models.llama4.text_models import LlamaModels


@dataclass(frozen=True)
class Llama4Architecture(Architecture):
    model_types = ("llama4",)
    title = "Llama 4 Omni"
    token_settings: ClassVar = {
        "image_token_index": "<|patch|>",
        "boi_token_index": "<|image_start|>",
        "eoi_token_index": "<|image_end|>",
    }

    tile: int  # Pixels along one side of a tile.
    adapter_width: int
    drop_class_token: bool

    @property
    def grid(self) -> int:
        """Patches along one side of a tile."""
        return self.tile // self.tower.patch

    @property
    def tokens_per_tile(self) -> int:
        return (self.grid // self.tower.merge) ** 2 + (not self.drop_class_token)

    @property
    def beyond_transformers(self) -> str | None:
        return None if self.drop_class_token else "class token among its image tokens"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        text, vision = settings.section("text_config"), settings.section("vision_config")
        settings.require(is_causal=True)
        tower = _read_tower(vision)
        tile, adapter_width = vision.size("image_size", 448), vision.size("projector_input_dim", 4096)
        if tile % (tower.patch * tower.merge):
            vision.refuse("image_size", f"must be a multiple of {tower.patch * tower.merge}, for the pixel shuffle")
        vision.require(projector_output_dim=adapter_width, vision_output_dim=adapter_width)
        return cls(
            decoder=_read_decoder(text),
            tower=tower,
            image_token_id=settings.size(settings.spelling("image_token_index", "image_token_id"), 200092),
            tile=tile,
            adapter_width=adapter_width,
            drop_class_token=vision.flag("drop_class_token", True),
        )

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        decoder, layers = self.decoder, range(sizes.layers)
        text = sizes.text_settings() | {
            "intermediate_size_mlp": 2 * sizes.ffn,
            "num_local_experts": sizes.experts,
            "moe_layers": [layer for layer in layers if decoder.is_moe(layer % decoder.layers)],
            "no_rope_layers": [int(layer % decoder.layers not in decoder.nope_layers) for layer in layers],
            "layer_types": None,
            "attention_chunk_size": decoder.chunk and 32,
            "floor_scale": 16,
        }
        width, adapter = 16 * sizes.tower_heads, 24 * sizes.tower_heads
        vision = {
            "num_hidden_layers": 2,
            "hidden_size": width,
            "num_attention_heads": sizes.tower_heads,
            "intermediate_size": width * self.tower.merge**2,
            "image_size": 2 * self.tower.merge * self.tower.patch,
        } | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), adapter)
        return {"text_config": text, "vision_config": vision}

    def list_weights(self) -> Iterator[Weight]:
        return llama4_weights(self.decoder, self.tower, self.grid, self.adapter_width)

    @classmethod
    def text_models(cls) -> "LlamaModels":
        from vlmkit.models.llama4.text_models import LlamaModels

        return LlamaModels()

    def tower_split_sizes(self) -> dict[str, int]:
        return {"adapter channels": self.adapter_width}

    def costs_class(self) -> type[Costs]:
        return Costs

    def model_class(self) -> "type[Llama4OmniModel]":
        from vlmkit.models.llama4.model import Llama4OmniModel

        return Llama4OmniModel

    def task_encoder_class(self) -> "type[Llama4TaskEncoder]":
        from vlmkit.models.llama4.inputs import Llama4TaskEncoder

        return Llama4TaskEncoder


def _read_decoder(text: Settings) -> DecoderShape:
    text.require(hidden_act="silu", attention_bias=False, attention_dropout=0.0, num_experts_per_tok=1)
    layers, hidden = text.size("num_hidden_layers", 48), text.size("hidden_size", 5120)
    heads, kv_heads = attention_heads(text, heads=40, kv_heads=8)

    # Despite its name, a 1 in no_rope_layers means that the layer uses rotary.
    uses_rotary = text.whole_numbers("no_rope_layers", []) or [
        (layer + 1) % text.size("no_rope_layer_interval", 4) for layer in range(layers)
    ]
    if len(uses_rotary) < layers:
        text.refuse("no_rope_layers", f"needs an entry for each of the {layers} layers")
    chunk = None if text.is_null("attention_chunk_size") else text.size("attention_chunk_size", 8192)
    kinds = text.get(
        "layer_types", ["chunked_attention" if used and chunk else "full_attention" for used in uses_rotary]
    )
    known = ["full_attention", "chunked_attention"] if chunk else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) < layers or any(kind not in known for kind in kinds):
        text.refuse("layer_types", f"needs full_attention or chunked_attention for each of the {layers} layers")

    step = 1 if text.has("moe_layers") else text.size("interleave_moe_layer_step", 1)
    expert_ffn = text.size("intermediate_size", 8192)
    moe_layers = text.whole_numbers("moe_layers", list(range(step - 1, layers, step)))
    if moe_layers and min(moe_layers) >= layers:
        text.refuse("moe_layers", f"names none of the {layers} layers")
    experts = Experts(
        count=text.size("num_local_experts", 16),
        top_k=1,
        ffn=expert_ffn,
        layers=frozenset(moe_layers) & set(range(layers)),
        score="sigmoid",
        scale_input=True,
        router_loss=text.number("router_aux_loss_coef", 0.001),
        shared_ffn=expert_ffn,
    )
    rotary, theta = rotary_settings(text, default_theta=5e5)
    temperature = Temperature(text.number("attn_scale", 0.1), text.size("floor_scale", 8192))
    return DecoderShape(
        vocab=text.size("vocab_size", 202048),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_size(text, 128),
        ffn=text.size("intermediate_size_mlp", 16384),
        eps=text.number("rms_norm_eps", 1e-5),
        init_std=text.number("initializer_range", 0.02),
        tied=text.flag("tie_word_embeddings", False),
        rotary=Rotary(theta, adjacent_pairs=True, scaling=rotary_scaling(rotary)),
        qk_norm="weightless" if text.flag("use_qk_norm", True) else None,
        experts=experts if experts.layers else None,
        nope_layers=frozenset(layer for layer in range(layers) if not uses_rotary[layer]),
        temperature=temperature if text.flag("attn_temperature_tuning", True) else None,
        chunked_layers=frozenset(layer for layer in range(layers) if kinds[layer] == "chunked_attention"),
        chunk=chunk,
    )


def _read_tower(vision: Settings) -> TowerShape:
    vision.require(num_channels=3, pixel_shuffle_ratio=0.5, attention_dropout=0.0, projector_dropout=0.0)
    _, theta = rotary_settings(vision, default_theta=1e4)
    heads = vision.size("num_attention_heads", 16)
    hidden = tower_width(vision, heads, 768)
    vision.require(intermediate_size=4 * hidden)  # transformers also takes it as the width after the pixel shuffle.
    return TowerShape(
        layers=vision.size("num_hidden_layers", 34),
        hidden=hidden,
        heads=heads,
        ffn=4 * hidden,
        eps=1e-5,
        init_std=vision.number("initializer_range", 0.02),
        tanh_gelu=False,
        rotary=Rotary(theta, adjacent_pairs=True),
        patch=vision.size("patch_size", 14),
        merge=2,
    )
