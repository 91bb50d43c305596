"""A Llama model's config as that of Llama 4's language part: dense layers with a plain rotary."""

from typing import Any

from vlmkit.models.decoders import read_llama
from vlmkit.models.settings import Settings
from vlmkit.specs.stack import DecoderNames


def text_config(llama: Settings) -> dict[str, Any]:
    """Llama's defaults are written out, as Llama 4 has others."""
    decoder = read_llama(llama, DecoderNames("model"), llama.flag("tie_word_embeddings", False))
    layer, attention, layers, theta = decoder.stack[0], decoder.attentions[0], decoder.layers, decoder.rotary.theta
    scaling = dict(llama.get("rope_scaling") or llama.get("rope_parameters", {}))
    if decoder.rotary.scaling:
        scaling["original_max_position_embeddings"] = decoder.rotary.scaling.original_length
    text = {
        "vocab_size": decoder.vocab,
        "num_hidden_layers": layers,
        "hidden_size": decoder.hidden,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "intermediate_size": layer.mlp.ffn,
        "intermediate_size_mlp": layer.mlp.ffn,
        "rms_norm_eps": decoder.norm.eps,
        "initializer_range": decoder.init_std,
        "tie_word_embeddings": decoder.tied,
        "max_position_embeddings": llama.size("max_position_embeddings", 2048),
        "rope_parameters": {"rope_type": scaling.pop("type", "default")} | scaling | {"rope_theta": theta},
        "moe_layers": [],
        "no_rope_layers": [1] * layers,
        "layer_types": ["full_attention"] * layers,
        "attention_chunk_size": None,
        "use_qk_norm": False,
        "attn_temperature_tuning": False,
    }
    ids = ("bos_token_id", "eos_token_id", "pad_token_id")
    return text | {name: llama.get(name) for name in ids if llama.has(name) or llama.is_null(name)}
