"""Llama 3.2 Vision's weight table."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vlmkit.models.tables import DecoderNames, TowerNames, decoder_weights, layer_norm, tower_weights
from vlmkit.weights.table import Plain, Weight

if TYPE_CHECKING:
    from vlmkit.models.mllama.config import MllamaArchitecture

_DECODER = DecoderNames(model="language_model.model", output_layer="language_model.lm_head.weight", feed_forward="mlp")
_LOCAL = TowerNames(
    layers="vision_model.transformer.layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    fc1="mlp.fc1",
    fc2="mlp.fc2",
)
_GLOBAL = replace(_LOCAL, layers="vision_model.global_transformer.layers")


def mllama_weights(architecture: "MllamaArchitecture") -> Iterator[Weight]:
    tower, decoder = architecture.tower, architecture.decoder
    width, std, ids, tiles = tower.hidden, tower.init_std, architecture.aspect_ratios + 1, architecture.tiles

    def vision(key: str, published: str, shape: tuple[int, ...], spread: float = 0.0, mean: float = 0.0) -> Weight:
        return Weight(f"vision_model.{key}", (f"vision_model.{published}",), shape, "vision", std=spread, mean=mean)

    def tile_embedding(key: str, published: str) -> Iterator[Weight]:
        yield vision(f"{key}.table", f"{published}.embedding.weight", (ids, tiles * width), std)
        yield vision(f"{key}.gate", f"{published}.gate", (1,))

    patches = vision("patch_embedding.weight", "patch_embedding.weight", (width, 3 * tower.patch**2), std)
    yield replace(patches, packing=Plain(published_shape=(width, 3, tower.patch, tower.patch)))
    yield vision("class_embedding", "class_embedding", (width,), width**-0.5)
    yield from tile_embedding("input_tiles", "pre_tile_positional_embedding")
    positions, tokens = "gated_positional_embedding", architecture.tile_tokens
    yield vision("position_table", f"{positions}.embedding", (tokens, width), width**-0.5)
    yield vision("tile_positions.table", f"{positions}.tile_embedding.weight", (ids, tiles * tokens * width), std)
    yield vision("tile_positions.gate", f"{positions}.gate", (1,))
    yield from layer_norm("vision_model.input_norm.", "vision_model.layernorm_pre", width, "vision")
    yield from tower_weights(tower, _LOCAL)
    yield from layer_norm("vision_model.output_norm.", "vision_model.layernorm_post", width, "vision")
    yield from tile_embedding("output_tiles", "post_tile_positional_embedding")
    yield from tower_weights(replace(tower, layers=architecture.global_layers), _GLOBAL, block="global_encoder")
    for layer in range(architecture.global_layers):
        for residual, gate in (("self_attn_bda", "gate_attn"), ("mlp_bda", "gate_ffn")):
            key, published = (
                f"global_encoder.layers.{layer}.{residual}.gate",
                f"global_transformer.layers.{layer}.{gate}",
            )
            yield vision(key, published, (1,), mean=math.pi / 4)
    shape = (decoder.hidden, architecture.feature_width)
    yield Weight("projector.weight", ("multi_modal_projector.weight",), shape, "projector", std=std)
    yield Weight("projector.bias", ("multi_modal_projector.bias",), shape[:1], "projector")
    yield from decoder_weights(decoder, _DECODER)
