"""Llama 3.2 Vision's tower: a local and a global encoder over all of an image's tiles, with aspect-ratio embeddings.

An image is one token, and always as many tiles. Its padding tiles are work like the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings, tower_width
from vlmkit.models.towers.tower import Tower, read_encoder
from vlmkit.specs.costs import ImageWork, pairs_within
from vlmkit.specs.layers import Attention, Mlp, MlpNames
from vlmkit.specs.stack import Block, Layer, Stack
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    from vlmkit.data.batch import CrossBatch, PackedBatch, TileBatch


@dataclass(frozen=True, kw_only=True)
class MllamaTower(Tower):
    module = "vlmkit.models.towers.encoders:MllamaEncoder"

    global_encoder: Stack
    tile: int  # Pixels along one side of a tile.
    tiles: int  # Each image is padded to this many.
    aspect_ratios: int
    tapped_layers: tuple[int, ...]

    @property
    def tile_tokens(self) -> int:
        """The class token and the patches."""
        return 1 + (self.tile // self.patch) ** 2

    @property
    def empty_tokens(self) -> int:
        """They round each tile up to a multiple of 8."""
        return -self.tile_tokens % 8

    @property
    def output_width(self) -> int:
        return (1 + len(self.tapped_layers)) * self.encoder.hidden

    @property
    def patches_per_image(self) -> int:
        return self.tiles * (self.tile_tokens + self.empty_tokens)

    @property
    def patches_per_token(self) -> float:
        return self.patches_per_image

    def blocks(self) -> Iterator[Block]:
        positions = "gated_positional_embedding"
        yield self.block(
            "patches",
            *self.patch_embedding("patch_embedding", (self.patch, self.patch), bias=False),
            self.class_embedding(),
            *self._gated_table("input_tiles", "pre_tile_positional_embedding", "embedding", self.tiles),
            self.position_table(f"{positions}.embedding", self.tile_tokens, self.encoder.hidden**-0.5),
            *self._gated_table("tile_positions", positions, "tile_embedding", self.tiles * self.tile_tokens),
            *self.norm("input_norm", "layernorm_pre"),
        )
        yield from self.layer_blocks(self.encoder, "encoder", "transformer.layers")
        tiles = self._gated_table("output_tiles", "post_tile_positional_embedding", "embedding", self.tiles)
        yield self.block("projector", *self.norm("output_norm", "layernorm_post"), *tiles)
        yield from self.layer_blocks(self.global_encoder, "global_encoder", "global_transformer.layers")

    def _gated_table(self, key: str, published: str, table: str, rows: int) -> Iterator[Weight]:
        shape = (self.aspect_ratios + 1, rows * self.encoder.hidden)
        yield Weight(f"{key}.table", (f"{published}.{table}.weight",), shape, std=self.encoder.init_std)
        yield Weight(f"{key}.gate", (f"{published}.gate",), (1,))

    def span(self, image_tokens: float, data: DataConfig) -> float:
        return self.patches_per_image

    def usual_share(self, sample_tokens: int) -> float:
        return 1 / sample_tokens

    def sample_work(self, tokens: float, image_tokens: float, data: DataConfig) -> ImageWork:
        """Each image fills all its tiles, which are the keys of both its segments and of two spans of text."""
        each = self.patches_per_token
        patches = image_tokens * each
        return ImageWork(patches, patches, patches * each, 2 * patches, tokens * min(each, patches), 2 * patches)

    def batch_work(self, batch: "PackedBatch") -> ImageWork:
        batch, patches = cast("CrossBatch", batch), round(batch.images.features * self.patches_per_token)
        return ImageWork(
            patches=patches,
            features=patches,
            tower_pairs=pairs_within(patches, batch.images.segments.lengths, batch.tower_keys.lengths),
            tower_keys=sum(batch.tower_keys.lengths),
            cross_pairs=pairs_within(batch.token_count, batch.cross_queries.lengths, batch.cross_keys.lengths),
            cross_keys=sum(batch.cross_keys.lengths),
        )


@dataclass(frozen=True, kw_only=True)
class InlineMllamaTower(MllamaTower):
    """For a decoder without cross-attention. It gives the tokens of an image's real tiles, which stand in the text."""

    module = "vlmkit.models.towers.encoders:InlineMllamaEncoder"

    @property
    def patches_per_token(self) -> float:
        """At most: of an image with one real tile."""
        return self.patches_per_image / self.tile_tokens

    def usual_share(self, sample_tokens: int) -> float:
        return Tower.usual_share(self, sample_tokens)

    def sample_work(self, tokens: float, image_tokens: float, data: DataConfig) -> ImageWork:
        patches = image_tokens * self.patches_per_token
        return ImageWork(patches, image_tokens, patches * self.patches_per_image, 2 * patches)

    def batch_work(self, batch: "PackedBatch") -> ImageWork:
        batch, lengths = cast("TileBatch", batch), batch.images.segments.lengths
        patches = len(lengths) // 2 * self.patches_per_image  # A last segment by itself is padding.
        pairs = pairs_within(patches, lengths, batch.tower_keys.lengths)
        return ImageWork(patches, batch.images.features, pairs, sum(batch.tower_keys.lengths))


def read_mllama_tower(vision: Settings, published: str) -> MllamaTower:
    vision.require(hidden_act="gelu", num_channels=3, norm_eps=1e-5, is_causal=False)
    heads = vision.size(vision.spelling("attention_heads", "num_attention_heads"), 16)
    layers, hidden = vision.size("num_hidden_layers", 32), tower_width(vision, heads, 1280)
    taps = vision.whole_numbers("intermediate_layers_indices", [3, 7, 15, 23, 30])
    if not taps or taps != sorted(set(taps)) or taps[-1] >= layers:
        vision.refuse("intermediate_layers_indices", f"must rise and stay below the {layers} layers")
    tile, tiles, patch = vision.size("image_size", 448), vision.size("max_num_tiles", 4), vision.size("patch_size", 14)
    if tile % patch:
        vision.refuse("image_size", f"must be a multiple of the patch size, {patch}")
    ratios = [[rows, columns] for rows in range(1, tiles + 1) for columns in range(1, tiles // rows + 1)]
    vision.require(supported_aspect_ratios=ratios, vision_output_dim=(1 + len(taps)) * hidden)
    names = MlpNames(("mlp.fc1",), "mlp.fc2")
    layer = Layer(
        Attention(heads, heads, hidden // heads, causal=False, rotary=False, windowed=True),
        Mlp(vision.size("intermediate_size", 5120), "gelu", gated=False, names=names, bias=True),
    )
    encoder, gated = read_encoder(vision, layer, layers, 1e-5), replace(layer, gates=("gate_attn", "gate_ffn"))
    return MllamaTower(
        published=published,
        encoder=encoder,
        global_encoder=replace(encoder, stack=(gated,) * vision.size("num_global_layers", 8)),
        patch=patch,
        merge=1,
        tile=tile,
        tiles=tiles,
        aspect_ratios=len(ratios),
        tapped_layers=tuple(taps),
    )
