"""A Llama model as Llama 4's language part: dense layers with a plain rotary, and a few more tokens."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vlmkit.base.errors import InputError
from vlmkit.data.encoding.byte_tokenizer import chat_template
from vlmkit.data.encoding.chat import ChatTokenizer
from vlmkit.models.architecture import TextModels
from vlmkit.models.decoders import read_llama
from vlmkit.models.prompts.formats import LLAMA4
from vlmkit.models.prompts.llama4 import IMAGE_TOKENS, Llama4TaskEncoder
from vlmkit.models.settings import Settings, check_decoder, check_loading
from vlmkit.specs.stack import DecoderNames
from vlmkit.weights.huggingface import PublishedWeights
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import EMBEDDING_KEY, OUTPUT_KEY, Qkv, Weight

_IMAGE_TOKENS = tuple(f"<|{name}|>" for name in IMAGE_TOKENS)
_HEADER_START, _HEADER_END, _END_OF_TURN = "<|header_start|>", "<|header_end|>", "<|eot|>"
_ROW_MULTIPLE = 8  # Of each tensor rank's share of the vocabulary, for fast matrix products.
# Goes before a text-only template, and hands it each turn as one string.
_IMAGES_AS_TEXT = (
    "{%- set flat = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- if message['content'] is string or not message['content'] -%}"
    "{%- set flat.messages = flat.messages + [message] -%}"
    "{%- else -%}"
    "{%- set text -%}{%- for part in message['content'] -%}"
    f"{{{{- part['text'] if part['type'] == 'text' else {Llama4TaskEncoder.placeholder!r} -}}}}"
    "{%- endfor -%}{%- endset -%}"
    "{%- set flat.messages = flat.messages + [dict(message, content=text)] -%}"
    "{%- endif -%}"
    "{%- endfor -%}"
    "{%- set messages = flat.messages %}"
)


class LlamaModels(TextModels):
    model_types = ("llama",)

    def extend_tokenizer(self, tokenizer: Any) -> str:
        size, template = len(tokenizer), _usable_template(tokenizer)
        tokens = list(_IMAGE_TOKENS)
        if template:
            tokenizer.chat_template = _IMAGES_AS_TEXT + template
        else:  # Its own end token closes a turn, as frozen embeddings could never learn a new one.
            tokenizer.eos_token = end = tokenizer.eos_token or _END_OF_TURN
            tokens += [_HEADER_START, _HEADER_END, end]
            marks = (tokenizer.bos_token or "", _HEADER_START, f"{_HEADER_END}\n\n", Llama4TaskEncoder.placeholder, end)
            tokenizer.chat_template = chat_template(*marks)
        tokenizer.add_tokens(tokens, special_tokens=True)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The processor pads batches.
        chat_format = "" if template else ", and Llama 4's chat format as it has none that marks turns with tokens"
        return f"{len(tokenizer) - size} tokens added{chat_format}"

    def family_config(self, config: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
        text = text_config(Settings(config))
        ours = {*_IMAGE_TOKENS, _HEADER_START, _HEADER_END, _END_OF_TURN}
        ids, rows = tokenizer.get_vocab(), text["vocab_size"]
        if strangers := [token for token, id_ in ids.items() if id_ >= rows and token not in ours]:
            raise InputError(
                f"vocab_size={rows} leaves {len(strangers)} of the tokenizer's tokens without an embedding; "
                "set model.processor to the tokenizer that belongs to these weights"
            )
        if (needed := max(ids.values()) + 1) > rows:  # Any tensor-parallel size divides the KV heads.
            text["vocab_size"] = needed + -needed % (_ROW_MULTIPLE * text["num_key_value_heads"])
        tokens = {key: ids[token] for key, token in LLAMA4.token_settings.items()}
        return {
            "model_type": "llama4",
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
        } | tokens

    def weights(self, folder: Path, config: Mapping[str, Any], table: Mapping[str, Weight]) -> StoredWeights:
        return _LlamaWeights(folder, table, text_config(Settings(config)))


def _usable_template(tokenizer: Any) -> str | None:
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    try:
        return template if template and ChatTokenizer(tokenizer, template) else None
    except InputError:
        return None


def text_config(llama: Settings) -> dict[str, Any]:
    """Llama's defaults are written out, as Llama 4 has others."""
    check_loading(llama)
    check_decoder(llama)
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


class _LlamaWeights(StoredWeights):
    def __init__(self, folder: Path, table: Mapping[str, Weight], text: Mapping[str, Any]) -> None:
        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name.removeprefix("language_model.").replace(".feed_forward.", ".mlp.") for name in names)

        def as_published(weight: Weight) -> Weight:
            rows = min(weight.shape[0], text["vocab_size"]) if weight.key in (EMBEDDING_KEY, OUTPUT_KEY) else None
            shape = (rows, *weight.shape[1:]) if rows else weight.shape
            return replace(weight, published=renamed(weight.published), aliases=renamed(weight.aliases), shape=shape)

        # Early checkpoints hold the rotary's frequencies, which transformers also ignores.
        buffers = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in range(text["num_hidden_layers"])}
        self._table = table
        self._published = PublishedWeights(folder, {key: as_published(each) for key, each in table.items()}, buffers)

    def read(self, key: str) -> torch.Tensor:
        weight, tensor = self._table[key], self._published.read(key)
        if isinstance(weight.packing, Qkv):
            return _with_adjacent_pairs(tensor, weight.packing)
        return _with_new_rows(tensor, weight.shape[0]) if len(tensor) < weight.shape[0] else tensor


def _with_adjacent_pairs(qkv: torch.Tensor, packing: Qkv) -> torch.Tensor:
    """Llama's rotary turns channel i with i + half, and Llama 4's 2i with 2i + 1.

    Queries and keys are reordered alike, so their products stay the same.
    """
    turned, values = qkv.unflatten(0, (packing.groups, packing.queries_per_group + 2, -1)).tensor_split([-1], dim=1)
    paired = turned.unflatten(2, (2, -1)).transpose(2, 3).flatten(2, 3)
    return torch.cat([paired, values], dim=1).flatten(0, 2)


def _with_new_rows(table: torch.Tensor, rows: int) -> torch.Tensor:
    """Each new row is the mean of its own share of the old ones: they differ, and none can have the top logit."""
    shares = min(rows - len(table), len(table))
    means = [table[row % shares :: shares].mean(0, dtype=torch.float64) for row in range(rows - len(table))]
    return torch.cat([table, torch.stack(means).to(table.dtype)])
