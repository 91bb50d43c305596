"""SigLIP as SmolVLM has it: tiles with learned positions, no class token, a final norm and a pixel shuffle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers.tower import Tower, read_encoder
from vlmkit.specs.layers import Activation, Attention, AttentionNames, Mlp, MlpNames
from vlmkit.specs.stack import Block, Layer

_ATTENTION = AttentionNames("layer_norm1", output="self_attn.out_proj")
_MLP = MlpNames(("mlp.fc1",), "mlp.fc2", "layer_norm2")


@dataclass(frozen=True, kw_only=True)
class SiglipTower(Tower):
    module = "vlmkit.models.towers.encoders:SiglipEncoder"
    outer_settings = ("scale_factor",)

    tile: int  # Pixels along one side of a tile.

    @property
    def grid(self) -> int:
        """Patches along one side of a tile. Pixels that are left over are not seen."""
        return self.tile // self.patch

    @property
    def tokens_per_tile(self) -> int:
        return (self.grid // self.merge) ** 2

    def blocks(self) -> Iterator[Block]:
        yield self.block(
            "patches",
            *self.patch_embedding("embeddings.patch_embedding", (self.patch, self.patch), bias=True),
            self.position_table("embeddings.position_embedding.weight", self.grid**2, self.encoder.init_std),
        )
        yield from self.layer_blocks(self.encoder, "encoder", "encoder.layers")
        yield self.block("projector", *self.norm("output_norm", "post_layernorm"))

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return self.grid**2


def read_siglip(settings: Settings, published: str) -> SiglipTower:
    """Takes the whole config, whose `scale_factor` is the pixel shuffle's."""
    vision, merge = settings.section("vision_config"), settings.size("scale_factor", 2)
    vision.require(hidden_act="gelu_pytorch_tanh", num_channels=3, attention_dropout=0.0)
    tile, patch = vision.size("image_size", 224), vision.size("patch_size", 32)
    if tile < patch or tile // patch % merge:
        settings.refuse("scale_factor", f"must divide the {tile // patch} patches along a tile's side")
    layer = siglip_layer(vision, "gelu_pytorch_tanh", hidden=1152, heads=16)
    encoder = read_encoder(vision, layer, vision.size("num_hidden_layers", 12), vision.number("layer_norm_eps", 1e-6))
    return SiglipTower(published=published, encoder=encoder, patch=patch, merge=merge, tile=tile)


def siglip_layer(vision: Settings, activation: Activation, hidden: int, heads: int) -> Layer:
    """CLIP's is the same. `hidden` and `heads` are defaults."""
    hidden, heads = vision.size("hidden_size", hidden), vision.size("num_attention_heads", heads)
    if hidden % heads:
        vision.refuse("hidden_size", f"must be a multiple of the {heads} heads")
    return Layer(
        Attention(heads, heads, hidden // heads, _ATTENTION, causal=False, rotary=False, bias=True),
        Mlp(vision.size("intermediate_size", 3072), activation, gated=False, names=_MLP, bias=True),
    )


def small_siglip(tower: Tower, sizes: SmallSizes) -> dict[str, Any]:
    return {
        "num_hidden_layers": 2,
        "hidden_size": 8 * sizes.tower_heads,
        "num_attention_heads": sizes.tower_heads,
        "intermediate_size": 24 * sizes.tower_heads,
        "patch_size": 8,
        "image_size": 2 * tower.merge * 8,
    }
