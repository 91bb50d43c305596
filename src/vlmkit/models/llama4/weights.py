"""Llama 4's weight table."""

from collections.abc import Iterator

from vlmkit.models.tables import DecoderNames, TowerNames, decoder_weights, layer_norm, tower_weights
from vlmkit.specs.shapes import DecoderShape, TowerShape
from vlmkit.weights.table import Weight

_DECODER = DecoderNames(
    model="language_model.model",
    output_layer="language_model.lm_head.weight",
    feed_forward="feed_forward",
    router="router",
)
_TOWER = TowerNames(
    layers="vision_model.model.layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    fc1="mlp.fc1",
    fc2="mlp.fc2",
)


def llama4_weights(decoder: DecoderShape, tower: TowerShape, grid: int, adapter: int) -> Iterator[Weight]:
    width, std = tower.hidden, tower.init_std
    for key, published, shape, spread in (
        ("patch_embedding.weight", "patch_embedding.linear.weight", (width, 3 * tower.patch**2), std),
        ("class_embedding", "class_embedding", (width,), width**-0.5),
        ("position_table", "positional_embedding_vlm", (grid**2 + 1, width), width**-0.5),
    ):
        yield Weight(f"vision_model.{key}", (f"vision_model.{published}",), shape, "vision", std=spread)
    yield from layer_norm("vision_model.input_norm.", "vision_model.layernorm_pre", width, "vision")
    yield from tower_weights(tower, _TOWER)
    yield from layer_norm("vision_model.output_norm.", "vision_model.layernorm_post", width, "vision")
    for linear, shape in (("fc1", (adapter, width * tower.merge**2)), ("fc2", (adapter, adapter))):
        names = (f"vision_model.vision_adapter.mlp.{linear}.weight",)
        yield Weight(f"vision_model.adapter.linear_{linear}.weight", names, shape, "vision", split="tensor", std=std)
    names = ("multi_modal_projector.linear_1.weight",)
    yield Weight("projector.weight", names, (decoder.hidden, adapter), "projector", std=std)
    yield from decoder_weights(decoder, _DECODER)
