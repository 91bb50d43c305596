"""SmolVLM's weight table."""

from collections.abc import Iterator

from vlmkit.models.tables import DecoderNames, TowerNames, decoder_weights, layer_norm, tower_weights
from vlmkit.specs.shapes import DecoderShape, TowerShape
from vlmkit.weights.table import Plain, Weight

_DECODER = DecoderNames(model="model.text_model", output_layer="lm_head.weight", feed_forward="mlp")
_TOWER = TowerNames(
    layers="model.vision_model.encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    fc1="mlp.fc1",
    fc2="mlp.fc2",
)


def smolvlm_weights(decoder: DecoderShape, tower: TowerShape, grid: int) -> Iterator[Weight]:
    yield from _siglip_weights(tower, grid)
    names, shape = ("model.connector.modality_projection.proj.weight",), (decoder.hidden, tower.hidden * tower.merge**2)
    yield Weight("projector.weight", names, shape, "projector", std=tower.init_std)
    yield from decoder_weights(decoder, _DECODER)


def _siglip_weights(tower: TowerShape, grid: int) -> Iterator[Weight]:
    width, std = tower.hidden, tower.init_std
    kernel = Plain(published_shape=(width, 3, tower.patch, tower.patch))
    for key, published, shape, packing, spread in (
        ("patch_embedding.weight", "patch_embedding.weight", (width, 3 * tower.patch**2), kernel, std),
        ("patch_embedding.bias", "patch_embedding.bias", (width,), Plain(), 0.0),
        ("position_table", "position_embedding.weight", (grid**2, width), Plain(), std),
    ):
        names = (f"model.vision_model.embeddings.{published}",)
        yield Weight(f"vision_model.{key}", names, shape, "vision", packing, std=spread)
    yield from tower_weights(tower, _TOWER)
    yield from layer_norm("vision_model.output_norm.", "model.vision_model.post_layernorm", width, "vision")
