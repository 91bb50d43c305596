"""CLIP's, SigLIP's and SigLIP 2's towers as LLaVA uses them: each patch that the last layer gives is a token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings
from vlmkit.models.towers.siglip import siglip_layer
from vlmkit.models.towers.tower import Tower, read_encoder
from vlmkit.specs.layers import Activation
from vlmkit.specs.stack import Block
from vlmkit.weights.table import PositionGrid, Weight

CLIP, SIGLIP, NAFLEX = "clip_vision_model", "siglip_vision_model", "siglip2_vision_model"
# By the model type of the tower alone. SigLIP 2 of a fixed size has SigLIP's.
TITLES = {CLIP: "CLIP", SIGLIP: "SigLIP", NAFLEX: "SigLIP 2 NaFlex"}


@dataclass(frozen=True, kw_only=True)
class ContrastiveTower(Tower):
    grid: int  # Entries along one side of the position table.

    def blocks(self) -> Iterator[Block]:
        yield self.block("patches", *self.input_weights())
        yield from self.layer_blocks(self.encoder, "encoder", "encoder.layers")
        last_norm = self.norm("output_norm", "post_layernorm")
        yield self.block("projector", *(replace(weight, unused=True) for weight in last_norm))

    def input_weights(self) -> Iterator[Weight]:
        yield from self.patch_embedding("embeddings.patch_embedding", None, bias=True)
        yield self.positions(self.grid**2)

    def positions(self, rows: int) -> Weight:
        table = self.position_table("embeddings.position_embedding.weight", rows, self.encoder.init_std)
        return replace(table, packing=PositionGrid())


@dataclass(frozen=True, kw_only=True)
class NaFlexTower(ContrastiveTower):
    """An image keeps its shape, and the position table is scaled to it."""

    module = "vlmkit.models.towers.encoders:NaFlexEncoder"

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return min(image_tokens, data.max_pixels / self.patch**2 if data.max_pixels else self.grid**2)


@dataclass(frozen=True, kw_only=True)
class SquareTower(ContrastiveTower):
    """Every image is one square. CLIP's has a class token before its patches, which is no image token."""

    module = "vlmkit.models.towers.encoders:SquareEncoder"

    side: int  # In pixels. Those that fill no patch are not seen.
    class_token: bool

    @property
    def length(self) -> int:
        return self.class_token + self.grid**2

    @property
    def patches_per_token(self) -> float:
        return self.length / self.grid**2

    def input_weights(self) -> Iterator[Weight]:
        yield from self.patch_embedding("embeddings.patch_embedding", (self.patch,) * 2, bias=not self.class_token)
        yield self.positions(self.length)
        if self.class_token:
            yield replace(self.class_embedding(), published=("embeddings.class_embedding",))
            yield from self.norm("input_norm", "pre_layrnorm")  # Spelt as published.

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return self.length


def read_contrastive(vision: Settings, published: str) -> ContrastiveTower:
    kind = vision.get("model_type")
    is_clip = kind == CLIP
    vision.require(num_channels=3, attention_dropout=0.0, is_causal=False, tie_last_hidden_states=False)
    if not is_clip and vision.flag("vision_use_head", True):
        vision.refuse("vision_use_head", "keeps a pooling head that nothing reads; it must be false")
    activation = vision.get("hidden_act", "quick_gelu" if is_clip else "gelu_pytorch_tanh")
    if activation not in get_args(Activation):
        vision.refuse("hidden_act", f"is not implemented; only {', '.join(get_args(Activation))} are")
    layers, eps = vision.size("num_hidden_layers", 12), vision.number("layer_norm_eps", 1e-5 if is_clip else 1e-6)
    patch = vision.size("patch_size", 32 if is_clip else 16)
    encoder = read_encoder(vision, siglip_layer(vision, activation, hidden=768, heads=12), layers, eps)
    shared: dict[str, Any] = {"published": published, "encoder": encoder, "patch": patch, "merge": 1}
    if kind == NAFLEX:
        if (grid := math.isqrt(rows := vision.size("num_patches", 256))) ** 2 != rows:
            vision.refuse("num_patches", "must be a square number")
        return NaFlexTower(grid=grid, **shared)
    if (side := vision.size("image_size", 224)) < patch:
        vision.refuse("image_size", f"is less than one patch of {patch} px")
    return SquareTower(grid=side // patch, side=side, class_token=is_clip, **shared)


def tower_section(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the tower's settings in the config of a CLIP or a SigLIP model, or of its tower alone."""
    kind = str(config.get("model_type"))
    if kind not in TITLES:
        if (kind := f"{kind}_vision_model") not in TITLES:
            return None
        config = config.get("vision_config_dict") or config.get("vision_config") or {}  # The first is an early CLIP's.
    return config | {"model_type": kind} | ({} if kind == CLIP else {"vision_use_head": False})
