"""Qwen3-VL's tower: whole images of any shape, with a 2D rotary and an interpolated position table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings, SmallSizes, rotary_settings, tower_width
from vlmkit.models.towers.tower import Tower, read_encoder
from vlmkit.specs.layers import Attention, AttentionNames, Mlp, MlpNames
from vlmkit.specs.stack import Block, Layer, Rotary

_ATTENTION = AttentionNames("norm1", ("attn.qkv",), "attn.proj")
_MLP = MlpNames(("mlp.linear_fc1",), "mlp.linear_fc2", "norm2")


@dataclass(frozen=True, kw_only=True)
class Qwen3VLTower(Tower):
    """It gives a list, for `Mergers`: the last layer's patches, then those of each DeepStack layer."""

    module = "vlmkit.models.towers.encoders:Qwen3VLEncoder"

    frames_per_patch: int
    position_grid: int  # Entries along one side of the learned position table.
    deepstack_layers: tuple[int, ...]

    @property
    def patch_values(self) -> int:
        return self.frames_per_patch * super().patch_values

    def blocks(self) -> Iterator[Block]:
        yield self.block(
            "patches",
            *self.patch_embedding("patch_embed.proj", (self.frames_per_patch, self.patch, self.patch), bias=True),
            self.position_table("pos_embed.weight", self.position_grid**2, self.encoder.init_std),
        )
        yield from self.layer_blocks(self.encoder, "encoder", "blocks")

    def span(self, image_tokens: float, data: DataConfig) -> float:
        patches = image_tokens * self.patches_per_token
        return min(patches, data.max_pixels / self.patch**2) if data.max_pixels else patches


def read_qwen3_vl_tower(vision: Settings, published: str, deepstack: bool = True) -> Qwen3VLTower:
    vision.require(hidden_act="gelu_pytorch_tanh", in_channels=3, is_causal=False)
    rotary, theta = rotary_settings(vision, default_theta=1e4)
    if rotary.get("rope_type") != "default":  # Which a tower takes as axial.
        rotary.require(rope_type="axial")
    heads = vision.size(vision.spelling("num_heads", "num_attention_heads"), 16)
    hidden, layers = tower_width(vision, heads, 1152), vision.size(vision.spelling("depth", "num_hidden_layers"), 27)
    vision.require(head_dim=hidden // heads)
    taps = vision.whole_numbers("deepstack_visual_indexes", [8, 16, 24]) if deepstack else []
    if taps != sorted(set(taps)) or any(tap >= layers for tap in taps):
        vision.refuse("deepstack_visual_indexes", f"must rise and stay below the depth, {layers}")
    positions = vision.size("num_position_embeddings", 2304)
    if math.isqrt(positions) ** 2 != positions:
        vision.refuse("num_position_embeddings", "must be a square number")
    layer = Layer(
        Attention(heads, heads, hidden // heads, _ATTENTION, causal=False, bias=True),
        Mlp(vision.size("intermediate_size", 4304), "gelu_pytorch_tanh", gated=False, names=_MLP, bias=True),
    )
    return Qwen3VLTower(
        published=published,
        encoder=read_encoder(vision, layer, layers, 1e-6, Rotary(theta, adjacent_pairs=False)),
        patch=vision.size("patch_size", 16),
        merge=vision.size("spatial_merge_size", 2),
        frames_per_patch=vision.size("temporal_patch_size", 2),
        position_grid=math.isqrt(positions),
        deepstack_layers=tuple(taps),
    )


def small_qwen3_vl_tower(vision: Settings, sizes: SmallSizes, decoder_width: int) -> dict[str, int]:
    return {
        "hidden_size": 8 * sizes.tower_heads,
        vision.spelling("num_heads", "num_attention_heads"): sizes.tower_heads,
        "intermediate_size": 24 * sizes.tower_heads,
        "out_hidden_size": decoder_width,
        "num_position_embeddings": 36,
    }
