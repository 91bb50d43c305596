"""Llama 4's tower: tiles with a class token each, then the pixel shuffle and an adapter of two linears."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings, rotary_settings, tower_width
from vlmkit.models.towers.tower import Tower, read_encoder
from vlmkit.specs.layers import Attention, Mlp, MlpNames, linear
from vlmkit.specs.stack import Block, Layer, Rotary


@dataclass(frozen=True, kw_only=True)
class Llama4Tower(Tower):
    module = "vlmkit.models.towers.encoders:Llama4Encoder"

    tile: int  # Pixels along one side of a tile.
    adapter_width: int
    drop_class_token: bool

    @property
    def grid(self) -> int:
        """Patches along one side of a tile."""
        return self.tile // self.patch

    @property
    def tokens_per_tile(self) -> int:
        return (self.grid // self.merge) ** 2 + (not self.drop_class_token)

    @property
    def output_width(self) -> int:
        return self.adapter_width

    @property
    def patches_per_token(self) -> float:
        return (self.grid**2 + 1) / self.tokens_per_tile

    def blocks(self) -> Iterator[Block]:
        width, adapter, std = self.encoder.hidden, self.adapter_width, self.encoder.init_std
        yield self.block(
            "patches",
            *self.patch_embedding("patch_embedding.linear", None, bias=False),
            self.class_embedding(),
            self.position_table("positional_embedding_vlm", self.grid**2 + 1, width**-0.5),
            *self.norm("input_norm", "layernorm_pre"),
        )
        yield from self.layer_blocks(self.encoder, "encoder", "model.layers")
        yield self.block(
            "projector",
            *self.norm("output_norm", "layernorm_post"),
            *linear("adapter.linear_fc1", ["vision_adapter.mlp.fc1"], (adapter, width * self.merge**2), "fc1", std),
            *linear("adapter.linear_fc2", ["vision_adapter.mlp.fc2"], (adapter, adapter), "fc2", std),
        )

    def split_sizes(self) -> list[tuple[str, int]]:
        return [*super().split_sizes(), ("adapter channels", self.adapter_width)]

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return self.grid**2 + 1


def read_llama4_tower(vision: Settings, published: str) -> Llama4Tower:
    vision.require(num_channels=3, pixel_shuffle_ratio=0.5, attention_dropout=0.0, projector_dropout=0.0)
    _, theta = rotary_settings(vision, default_theta=1e4)
    heads = vision.size("num_attention_heads", 16)
    hidden, tile, patch = tower_width(vision, heads, 768), vision.size("image_size", 448), vision.size("patch_size", 14)
    vision.require(intermediate_size=4 * hidden)  # transformers also takes it as the width after the pixel shuffle.
    if tile % (2 * patch):
        vision.refuse("image_size", f"must be a multiple of {2 * patch}, for the pixel shuffle")
    adapter_width = vision.size("projector_input_dim", 4096)
    vision.require(projector_output_dim=adapter_width, vision_output_dim=adapter_width)
    layer = Layer(
        Attention(heads, heads, hidden // heads, causal=False, bias=True),
        Mlp(4 * hidden, "gelu", gated=False, names=MlpNames(("mlp.fc1",), "mlp.fc2"), bias=True),
    )
    layers = vision.size("num_hidden_layers", 34)
    encoder = read_encoder(vision, layer, layers, 1e-5, Rotary(theta, adjacent_pairs=True))
    return Llama4Tower(
        published=published,
        encoder=encoder,
        patch=patch,
        merge=2,
        tile=tile,
        adapter_width=adapter_width,
        drop_class_token=vision.flag("drop_class_token", True),
    )
