"""Qwen3-VL's weight table."""

from collections.abc import Iterator

from vlmkit.models.tables import (
    DecoderNames,
    TowerNames,
    column_linear,
    decoder_weights,
    layer_norm,
    row_linear,
    tower_weights,
)
from vlmkit.specs.shapes import DecoderShape, TowerShape
from vlmkit.weights.table import Plain, Weight

_DECODER = DecoderNames(model="model.language_model", output_layer="lm_head.weight", feed_forward="mlp", router="gate")
_TOWER = TowerNames(
    layers="model.visual.blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    mlp_norm="norm2",
    fc1="mlp.linear_fc1",
    fc2="mlp.linear_fc2",
)


def qwen3_vl_weights(decoder: DecoderShape, tower: TowerShape, frames: int, position_grid: int) -> Iterator[Weight]:
    width, std = tower.hidden, tower.init_std
    merged = width * tower.merge**2

    def merger(key: str, published: str, norm_width: int) -> Iterator[Weight]:
        yield from layer_norm(f"{key}.norm.", f"{published}.norm", norm_width, "projector")
        fc1, fc2 = (merged, merged), (decoder.hidden, merged)
        yield from column_linear(f"{key}.mlp.linear_fc1", f"{published}.linear_fc1", fc1, "projector", std)
        yield from row_linear(f"{key}.mlp.linear_fc2", f"{published}.linear_fc2", fc2, "projector", std)

    kernel = Plain(published_shape=(width, 3, frames, tower.patch, tower.patch))
    for key, published, shape, packing, spread in (
        ("patch_embedding.weight", "patch_embed.proj.weight", (width, 3 * frames * tower.patch**2), kernel, std),
        ("patch_embedding.bias", "patch_embed.proj.bias", (width,), Plain(), 0.0),
        ("position_table", "pos_embed.weight", (position_grid**2, width), Plain(), std),
    ):
        yield Weight(f"vision_model.{key}", (f"model.visual.{published}",), shape, "vision", packing, std=spread)
    yield from tower_weights(tower, _TOWER)
    yield from merger("projector.merger", "model.visual.merger", width)
    for level in range(decoder.deepstack_levels):
        yield from merger(f"projector.deepstack_{level}", f"model.visual.deepstack_merger_list.{level}", merged)
    yield from decoder_weights(decoder, _DECODER)
