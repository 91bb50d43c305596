"""SmolVLM's settings, as transformers names them: a SigLIP tower, a pixel shuffle and a Llama decoder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlmkit.models.family import Architecture, SmallSizes
from vlmkit.models.settings import Settings, attention_heads, head_size, rotary_scaling, rotary_settings
from vlmkit.models.smolvlm.costs import Costs
from vlmkit.models.smolvlm.weights import smolvlm_weights
from vlmkit.specs.shapes import DecoderShape, Rotary, TowerShape
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    from vlmkit.models.smolvlm.inputs import SmolVLMTaskEncoder
    from vlmkit.models.smolvlm.model import SmolVLMModel


@dataclass(frozen=True)
class SmolVLMArchitecture(Architecture):
    model_types = ("idefics3", "smolvlm")
    title = "SmolVLM"
    token_settings: ClassVar = {"image_token_id": "<image>"}

    tile: int  # Pixels along one side of a tile.

    @property
    def grid(self) -> int:
        """Patches along one side of a tile. Pixels that are left over are not seen."""
        return self.tile // self.tower.patch

    @property
    def tokens_per_tile(self) -> int:
        return (self.grid // self.tower.merge) ** 2

    @classmethod
    def read(cls, settings: Settings) -> Self:
        text, vision = settings.section("text_config"), settings.section("vision_config")
        tower, tile = _read_tower(vision, merge=settings.size("scale_factor", 2)), vision.size("image_size", 224)
        if tile < tower.patch or tile // tower.patch % tower.merge:
            settings.refuse("scale_factor", f"must divide the {tile // tower.patch} patches along a tile's side")
        return cls(
            decoder=_read_decoder(text, tied=settings.flag("tie_word_embeddings", False)),
            tower=tower,
            image_token_id=settings.size("image_token_id", 128257),
            tile=tile,
        )

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text = sizes.text_settings()
        text["vocab_size"] += 1  # As in the published models, tensor ranks do not divide it.
        text["hidden_size"] = 16 * text["num_attention_heads"]
        vision = {
            "num_hidden_layers": 2,
            "hidden_size": 8 * sizes.tower_heads,
            "num_attention_heads": sizes.tower_heads,
            "intermediate_size": 24 * sizes.tower_heads,
            "patch_size": 8,
            "image_size": 2 * self.tower.merge * 8,
        }
        return {"text_config": text, "vision_config": vision}

    def list_weights(self) -> Iterator[Weight]:
        return smolvlm_weights(self.decoder, self.tower, self.grid)

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Both model types have one tower, under two type names."""
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        return config | {"vision_config": vision}

    def tower_split_sizes(self) -> dict[str, int]:
        return {}

    def costs_class(self) -> type[Costs]:
        return Costs

    def model_class(self) -> "type[SmolVLMModel]":
        from vlmkit.models.smolvlm.model import SmolVLMModel

        return SmolVLMModel

    def task_encoder_class(self) -> "type[SmolVLMTaskEncoder]":
        from vlmkit.models.smolvlm.inputs import SmolVLMTaskEncoder

        return SmolVLMTaskEncoder


def _read_decoder(text: Settings, tied: bool) -> DecoderShape:
    text.require(model_type="llama", hidden_act="silu", attention_bias=False, mlp_bias=False, attention_dropout=0.0)
    hidden = text.size("hidden_size", 4096)
    heads, kv_heads = attention_heads(text)
    rotary, theta = rotary_settings(text, default_theta=1e4)
    return DecoderShape(
        vocab=text.size("vocab_size", 32000),
        layers=text.size("num_hidden_layers", 32),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_size(text, hidden // heads),
        ffn=text.size("intermediate_size", 11008),
        eps=text.number("rms_norm_eps", 1e-6),
        init_std=text.number("initializer_range", 0.02),
        tied=tied,
        rotary=Rotary(theta, adjacent_pairs=False, scaling=rotary_scaling(rotary)),
        qk_norm=None,
    )


def _read_tower(vision: Settings, merge: int) -> TowerShape:
    vision.require(hidden_act="gelu_pytorch_tanh", num_channels=3, attention_dropout=0.0)
    hidden, heads = vision.size("hidden_size", 1152), vision.size("num_attention_heads", 16)
    if hidden % heads:
        vision.refuse("hidden_size", f"must be a multiple of the {heads} heads")
    return TowerShape(
        layers=vision.size("num_hidden_layers", 12),
        hidden=hidden,
        heads=heads,
        ffn=vision.size("intermediate_size", 3072),
        eps=vision.number("layer_norm_eps", 1e-6),
        init_std=vision.number("initializer_range", 0.02),
        tanh_gelu=True,
        rotary=None,
        patch=vision.size("patch_size", 32),
        merge=merge,
    )
