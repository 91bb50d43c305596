"""Write a small random Hugging Face vision-language checkpoint, fully offline."""

import json
import re
import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

FAMILIES = ("qwen3_vl", "qwen3_vl_tied", "qwen3_vl_moe", "llama4", "llama4_maverick", "mllama", "smolvlm")
FAMILIES += ("qwen3_5", "qwen3_5_moe")
GEMMA = ("gemma4", "gemma4_e", "gemma4_moe")
FAMILIES += GEMMA
MAX_POSITIONS = 8192
Parts = tuple[hf.PreTrainedConfig, hf.ProcessorMixin]


@dataclass(frozen=True)
class Size:
    """Dimensions shared by all families. No expert matrix is square, so its shape tells its layout."""

    vocab: int
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    qwen_head_dim: int
    experts: int
    expert_ffn: int
    rope_theta: float
    chunk: int
    vit_layers: int
    vit_hidden: int
    vit_taps: tuple[int, ...]
    grid: int  # Patches along one side of a tile.


SIZES = {
    "tiny": Size(
        vocab=512, layers=4, hidden=128, ffn=192, heads=8, kv_heads=4, qwen_head_dim=32,
        experts=8, expert_ffn=48, rope_theta=1e3, chunk=32,
        vit_layers=6, vit_hidden=48, vit_taps=(1, 3, 4), grid=4,
    ),
    "small": Size(
        vocab=32768, layers=8, hidden=512, ffn=1536, heads=8, kv_heads=2, qwen_head_dim=64,
        experts=16, expert_ffn=160, rope_theta=5e5, chunk=512,
        vit_layers=8, vit_hidden=224, vit_taps=(2, 4, 6), grid=8,
    ),
}  # fmt: skip

QWEN_TOKENS = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end
    quad_start quad_end vision_start vision_end vision_pad image_pad video_pad"""
LLAMA4_TOKENS = """begin_of_text end_of_text header_start header_end eom eot python_start python_end
    finetune_right_pad image_start image_end tile_x_separator tile_y_separator image patch"""
MLLAMA_TOKENS = """begin_of_text end_of_text finetune_right_pad_id step_id start_header_id
    end_header_id eom_id eot_id python_tag image"""

GEMMA_TOKENS = {
    "sot_token": "<|turn>", "eot_token": "<turn|>", "soc_token": "<|channel>", "eoc_token": "<channel|>",
    "boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>",
    "boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>",
}  # fmt: skip
GEMMA_RANGES = {
    "[qk]_norm": (0.3, 0.6),  # Nothing else scales the attention's scores down.
    r"language_model\.norm": (-1.5, 1.5),  # Or the scaled, tied embeddings would have each token predict itself.
    "layer_scalar": (0.6, 0.95),
    r"router\.scale": (8.0, 16.0),  # The router divides by the root of the hidden size.
    "per_expert_scale": (0.5, 1.5),
    "position_embedding_table": (-0.8, 0.8),
    "std_bias": (-8.0, 8.0),  # The pooling multiplies by the root of the tower's width.
    "std_scale": (0.03, 0.08),
    "put_min": (-2.5, -1.5),
    "put_max": (1.5, 2.5),
}

# The default date is fixed so that a rendered prompt does not depend on the clock.
MLLAMA_SYSTEM_TURN = r"""
{%- set seen = namespace(image=false) -%}
{%- for turn in messages if turn.content is not string -%}
  {%- if "image" in turn.content | map(attribute="type") -%}{%- set seen.image = true -%}{%- endif -%}
{%- endfor -%}
{%- set given = messages[0].role == "system" -%}
{%- if given or not seen.image -%}
  {{- header("system") ~ "Cutting Knowledge Date: December 2023\nToday Date: " -}}
  {{- date_string | default("26 Jul 2024") ~ "\n\n" -}}
  {{- (body(messages[0].content) | trim if given else "") ~ "<|eot_id|>" -}}
{%- endif -%}
{%- set messages = messages[1:] if given else messages -%}"""


# It takes content only as a list of parts, as some published ones do.
SMOLVLM_TEMPLATE = r"""
{{- bos_token -}}
{%- for turn in messages -%}
  {{- turn.role | capitalize ~ ":" ~ ("" if turn.content[0].type == "image" else " ") -}}
  {%- for part in turn.content -%}
    {%- if part.type == "text" -%}{{ part.text }}{%- elif part.type == "image" -%}<image>{%- endif -%}
  {%- endfor -%}
  {{- "<end_of_utterance>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}Assistant:{%- endif -%}
"""


# Only an answer after the last question has a think block. The generation prompt opens one, or holds an empty one.
QWEN3_5_TURNS = r"""
{%- macro think(thought) -%}{{ "<think>\n" ~ thought ~ "\n</think>\n\n" }}{%- endmacro -%}
{%- for turn in messages -%}
  {%- set text = body(turn.content) | trim -%}
  {%- if turn.role == "assistant" -%}
    {%- set thought, _, answer = text.rpartition("</think>") -%}
    {%- set past = "user" in messages[loop.index:] | map(attribute="role") -%}
    {%- set text = ("" if past else think(thought.removeprefix("<think>") | trim)) ~ answer.lstrip("\n") -%}
  {%- endif -%}
  {{- header(turn.role) ~ text ~ "<|im_end|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ header("assistant") ~ ("<think>\n" if enable_thinking else think("")) }}{%- endif -%}
"""
QWEN3_5_RANGES = {
    "A_log": (-4.0, -1.0),  # A slow decay, so that state which leaks into the next sample shows.
    "dt_bias": (-1.0, 1.0),
    r"linear_attn\.norm": (0.7, 1.5),
    r"language_model\..*norm": (-0.3, 0.5),  # These scale by 1 + weight.
}


def chat_template(header: str, end: str, media: dict[str, str], prologue: str = "", turns: str = "") -> str:
    """Build a template from a role header (with a ROLE slot), a turn ending and placeholders, or its own `turns`."""
    before, after = header.split("ROLE")
    return (
        "{%- set media = " + repr(media) + " -%}\n"
        "{%- macro header(role) -%}{{ " + f"{before!r} ~ role ~ {after!r}" + " }}{%- endmacro -%}\n"
        "{%- macro body(content) -%}\n"
        "  {%- if content is string -%}{{ content }}{%- else -%}\n"
        "    {%- for part in content -%}\n"
        "      {{- part.text if part.type == 'text' else media[part.type] -}}\n"
        "    {%- endfor -%}\n"
        "  {%- endif -%}\n"
        "{%- endmacro -%}\n" + prologue + "\n"
    ) + (
        turns
        or "{%- for turn in messages -%}\n  {{- header(turn.role) ~ body(turn.content) ~ "
        + repr(end)
        + " -}}\n{%- endfor -%}\n{%- if add_generation_prompt -%}{{ header('assistant') }}{%- endif -%}\n"
    )


def byte_vocab(length: int) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Return 256 bytes, a few merges, and unreachable fillers that let every id decode."""
    words = ("ĊĊ", "user", "assistant", "system", "Ġthe")  # Ċ is a newline, Ġ a space.
    merges = [(word[:i], word[i]) for word in words for i in range(1, len(word))]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokens += [f"[{i}]" for i in range(len(tokens), length)]
    return {token: i for i, token in enumerate(tokens)}, merges


def special_tokens(names: str) -> list[str]:
    return [f"<|{name}|>" for name in names.split()]


def llama_tokenizer(names: str, length: int, eos: str, pad: str) -> hf.PreTrainedTokenizerFast:
    """Return a tokenizer of `length` ids that ends in the special tokens and prepends BOS."""
    specials = special_tokens(names)
    bos = specials[0]
    backend = Tokenizer(models.BPE(*byte_vocab(length - len(specials))))
    pieces = Regex(r" ?\p{L}+|\p{N}{1,3}|\n+|\s|[^\s\p{L}\p{N}]+")
    backend.pre_tokenizer = pre_tokenizers.Sequence([
        pre_tokenizers.Split(pieces, "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ])  # fmt: skip
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=pad,
        model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip


def text_config(size: Size, **overrides: Any) -> dict[str, Any]:
    return {
        "vocab_size": size.vocab,
        "num_hidden_layers": size.layers,
        "hidden_size": size.hidden,
        "intermediate_size": size.ffn,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "max_position_embeddings": MAX_POSITIONS,
    } | overrides


def llama_rope(size: Size, scaled: bool) -> dict[str, Any]:
    """The short original context puts frequencies in each of the three llama3 scaling bands."""
    if not scaled:
        return {"rope_type": "default", "rope_theta": size.rope_theta}
    return {
        "rope_type": "llama3", "rope_theta": size.rope_theta, "factor": 8.0,
        "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 2 * size.chunk,
    }  # fmt: skip


def token_ids(tokenizer: hf.PreTrainedTokenizerBase, **names: str) -> dict[str, int]:
    return {key: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}


def control_ids(tokenizer: hf.PreTrainedTokenizerBase) -> dict[str, Any]:
    return {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}


def build_qwen3_vl(size: Size, moe: bool, tied: bool) -> Parts:
    # The tokenizer stops short of the embedding, which leaves padding rows.
    tokenizer = hf.Qwen2Tokenizer(*byte_vocab(size.vocab - 32), unk_token=None)
    tokenizer.add_special_tokens({"extra_special_tokens": special_tokens(QWEN_TOKENS)})
    tokenizer.eos_token = "<|im_end|>"
    pairs = size.qwen_head_dim // 2
    spatial = (pairs - 4) // 3  # Leaves a purely temporal tail after the interleaved part.
    rope = {
        "rope_type": "default", "rope_theta": size.rope_theta,
        "mrope_section": [pairs - 2 * spatial, spatial, spatial], "mrope_interleaved": True,
    }  # fmt: skip
    text = text_config(size, head_dim=size.qwen_head_dim, rope_parameters=rope, tie_word_embeddings=tied)
    if moe:
        text.update(num_experts=size.experts, num_experts_per_tok=2, moe_intermediate_size=size.expert_ffn)
    vision = dict(
        depth=size.vit_layers, hidden_size=size.vit_hidden, intermediate_size=3 * size.vit_hidden,
        num_heads=4, out_hidden_size=size.hidden, num_position_embeddings=(size.grid + 2) ** 2,
        deepstack_visual_indexes=list(size.vit_taps),
    )  # fmt: skip
    ids = token_ids(
        tokenizer, image_token_id="image_pad", video_token_id="video_pad",
        vision_start_token_id="vision_start", vision_end_token_id="vision_end",
    )  # fmt: skip
    config_class = hf.Qwen3VLMoeConfig if moe else hf.Qwen3VLConfig
    config = config_class(text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)

    low, high = 4 * 32**2, size.grid**2 * 32**2  # One token covers 32 x 32 pixels.
    shared = dict(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    media = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    return config, hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(size={"shortest_edge": low, "longest_edge": high}, **shared),
        tokenizer,
        hf.Qwen3VLVideoProcessor(size={"shortest_edge": low, "longest_edge": 4 * high}, **shared),
        chat_template=chat_template("<|im_start|>ROLE\n", "<|im_end|>\n", media),
    )


def build_qwen3_5(size: Size, moe: bool) -> Parts:
    """Qwen3-VL's tower, less DeepStack, and its processor. The dense model is tied."""
    older, processor = build_qwen3_vl(size, moe=False, tied=False)
    processor.tokenizer.add_tokens(["<think>", "</think>"])
    media = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    processor.chat_template = chat_template("<|im_start|>ROLE\n", "", media, turns=QWEN3_5_TURNS)
    pairs = size.qwen_head_dim // 4  # A quarter of each head turns, on a base so low that even the last pair shows.
    rope = {
        "rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": 0.25,
        "mrope_section": [(pairs + 2 - axis) // 3 for axis in range(3)], "mrope_interleaved": True,
    }  # fmt: skip
    text = text_config(
        size, head_dim=2 * size.qwen_head_dim, rope_parameters=rope, tie_word_embeddings=not moe,
        # A sample's first output is its query times its key, and then normed. Where that product is near zero, an eps
        # of 1e-6 leaves anyone's fp32 gradients, transformers' too, 4e-4 from those in fp64.
        rms_norm_eps=1e-4, linear_num_key_heads=4, linear_num_value_heads=8,
        linear_key_head_dim=size.hidden // 8, linear_value_head_dim=3 * size.hidden // 16, mtp_num_hidden_layers=1,
        **token_ids(processor.tokenizer, eos_token_id="endoftext"),  # As published: it ends no turn.
    )  # fmt: skip
    if moe:
        del text["intermediate_size"]
        text.update(
            num_experts=size.experts, num_experts_per_tok=2, moe_intermediate_size=size.expert_ffn,
            shared_expert_intermediate_size=2 * size.expert_ffn,
        )  # fmt: skip
    widths = ("depth", "hidden_size", "intermediate_size", "num_heads", "out_hidden_size", "num_position_embeddings")
    vision = {name: getattr(older.vision_config, name) for name in widths}
    ids = {name: value for name, value in vars(older).items() if name.endswith("_token_id")}
    config_class = hf.Qwen3_5MoeConfig if moe else hf.Qwen3_5Config
    return config_class(text_config=text, vision_config=vision, tie_word_embeddings=not moe, **ids), processor


def add_draft_layer(path: Path) -> None:
    """Add the `mtp.*` that Qwen3.5 is published with and transformers drops: a layer that attends, and a linear."""
    tensors, layer = load_file(path), "model.language_model.layers.3."
    draft = {name.replace(layer, "mtp.layers.0."): each * 0.5 for name, each in tensors.items() if layer in name}
    draft["mtp.fc.weight"] = draft["mtp.layers.0.self_attn.o_proj.weight"] + 1
    save_file({name: each.clone() for name, each in (tensors | draft).items()}, path, metadata={"format": "pt"})


def build_llama4(size: Size, maverick: bool) -> Parts:
    tokenizer = llama_tokenizer(LLAMA4_TOKENS, size.vocab, "<|eot|>", "<|finetune_right_pad|>")
    text = text_config(
        size, head_dim=size.hidden // size.heads, rope_parameters=llama_rope(size, not maverick),
        intermediate_size=2 * size.expert_ffn, intermediate_size_mlp=size.ffn,
        num_local_experts=size.experts if maverick else size.experts // 2,
        interleave_moe_layer_step=2 if maverick else 1, use_qk_norm=not maverick,
        attention_chunk_size=size.chunk, floor_scale=size.chunk // 4,
        **control_ids(tokenizer),
    )  # fmt: skip
    tile, adapter = 14 * size.grid, 3 * size.vit_hidden
    vision = dict(
        num_hidden_layers=size.vit_layers, hidden_size=size.vit_hidden, num_attention_heads=4,
        intermediate_size=4 * size.vit_hidden,  # Doubles as the width after the pixel shuffle.
        projector_input_dim=adapter, projector_output_dim=adapter, vision_output_dim=adapter,
        image_size=tile,
    )  # fmt: skip
    ids = token_ids(tokenizer, boi_token_index="image_start", eoi_token_index="image_end", image_token_index="patch")
    template = chat_template(
        "<|header_start|>ROLE<|header_end|>\n\n", "<|eot|>", {"image": "<|image|>"}, "{{- bos_token -}}"
    )
    images = hf.Llama4ImageProcessor(size={"height": tile, "width": tile}, max_patches=4)
    config = hf.Llama4Config(text_config=text, vision_config=vision, **ids)
    return config, hf.Llama4Processor(images, tokenizer, chat_template=template)


def build_mllama(size: Size) -> Parts:
    # One id more than the vocabulary: <|image|> gets an embedding row but no logit.
    tokenizer = llama_tokenizer(MLLAMA_TOKENS, size.vocab + 1, "<|eot_id|>", "<|finetune_right_pad_id|>")
    text = text_config(
        size, num_hidden_layers=8, cross_attention_layers=[2, 5], rope_parameters=llama_rope(size, True),
        **control_ids(tokenizer),
    )  # fmt: skip
    tile = 14 * size.grid
    vision = dict(
        num_hidden_layers=size.vit_layers, num_global_layers=2, hidden_size=size.vit_hidden,
        intermediate_size=4 * size.vit_hidden, attention_heads=4, image_size=tile,
        intermediate_layers_indices=list(size.vit_taps),
        vision_output_dim=(1 + len(size.vit_taps)) * size.vit_hidden,
    )  # fmt: skip
    template = chat_template(
        "<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", {"image": "<|image|>"},
        "{{- bos_token -}}" + MLLAMA_SYSTEM_TURN,
    )  # fmt: skip
    images = hf.MllamaImageProcessor(size={"height": tile, "width": tile})
    config = hf.MllamaConfig(text_config=text, vision_config=vision, **token_ids(tokenizer, image_token_index="image"))
    return config, hf.MllamaProcessor(images, tokenizer, chat_template=template)


def smolvlm_tokenizer(length: int) -> hf.GPT2Tokenizer:
    """A space merges with a letter, so the one after "Assistant:" is part of the answer's first token."""
    unk, bos, pad = special_tokens("endoftext im_start im_end")
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    added = ["<global-img>", *places, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    merges = [("Ċ", "Ċ"), *(("Ġ", letter) for letter in string.ascii_letters)]
    tokens = [unk, bos, pad, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokens += [f"[{i}]" for i in range(len(tokens), length - len(added))]
    vocab = {token: i for i, token in enumerate(tokens)}
    tokenizer = hf.GPT2Tokenizer(vocab, merges, unk_token=unk, bos_token=bos, eos_token=pad, pad_token=pad)
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.eos_token = "<end_of_utterance>"
    return tokenizer


def build_smolvlm(size: Size) -> Parts:
    tokenizer = smolvlm_tokenizer(size.vocab - 1)  # Odd, so that tensor ranks pad it.
    text = text_config(
        size, model_type="llama", vocab_size=len(tokenizer), rms_norm_eps=1e-5, rope_parameters=llama_rope(size, False),
        **control_ids(tokenizer) | {"eos_token_id": tokenizer.pad_token_id},  # As published: it ends no turn.
    )  # fmt: skip
    side, shuffle, patch = 2 * size.grid, 4, 8
    tile = patch * side
    vision = dict(
        num_hidden_layers=size.vit_layers, hidden_size=size.vit_hidden, intermediate_size=4 * size.vit_hidden,
        num_attention_heads=4, image_size=tile, patch_size=patch,
    )  # fmt: skip
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    config = hf.Idefics3Config(text_config=text, vision_config=vision, scale_factor=shuffle, image_token_id=image_id)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 2 * tile}, max_image_size={"longest_edge": tile})
    return config, hf.Idefics3Processor(images, tokenizer, (side // shuffle) ** 2, chat_template=SMOLVLM_TEMPLATE)


def gemma_tokenizer(length: int) -> hf.GemmaTokenizer:
    """It knows ASCII, and spells the rest in bytes."""
    words = ("\n\n", "user", "model", "system", "▁the")
    merges = [(word[:i], word[i]) for word in words for i in range(1, len(word))]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *GEMMA_TOKENS.values(), "<|video|>"]
    tokens += [*(f"<0x{byte:02X}>" for byte in range(256)), "\n", "▁", *map(chr, range(33, 127)), *map("".join, merges)]
    tokens += [f"[{i}]" for i in range(len(tokens), length)]
    return hf.GemmaTokenizer({token: i for i, token in enumerate(tokens)}, merges, extra_special_tokens=GEMMA_TOKENS)


def build_gemma4(size: Size, edge: bool, moe: bool) -> Parts:
    """With `edge` it is like the E sizes. Its window is shorter than an image, unless it is `small`."""
    tokenizer = gemma_tokenizer(size.vocab)
    # Two global layers at least: a wrong mask among image tokens in the last layer reaches no answer.
    layers, period = (max(6, size.layers), 2) if edge else (size.layers, size.layers // 2)
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": size.rope_theta / 10},
        "full_attention": {"rope_type": "proportional", "rope_theta": size.rope_theta, "partial_rotary_factor": 0.25},
    }
    text = text_config(
        size, num_hidden_layers=layers, head_dim=size.qwen_head_dim, global_head_dim=2 * size.qwen_head_dim,
        layer_types=((period - 1) * ["sliding_attention"] + ["full_attention"]) * (layers // period),
        sliding_window=size.chunk * 3 // 4, rope_parameters=rope, final_logit_softcapping=5.0,
        vocab_size_per_layer_input=size.vocab, hidden_size_per_layer_input=size.hidden // 8 if edge else 0,
        **control_ids(tokenizer),
    )  # fmt: skip
    if edge:
        text.update(num_kv_shared_layers=layers // 2, use_double_wide_mlp=True, num_key_value_heads=1)
    else:
        text.update(use_bidirectional_attention="vision", attention_k_eq_v=True)
        text.update(num_key_value_heads=4, num_global_key_value_heads=2)
    if moe:
        text.update(enable_moe_block=True, num_experts=size.experts, top_k_experts=2)
        text.update(moe_intermediate_size=size.expert_ffn, intermediate_size=size.ffn // 2)
    vision = dict(
        num_hidden_layers=size.vit_taps[0] * 2, hidden_size=size.vit_hidden, intermediate_size=3 * size.vit_hidden,
        num_attention_heads=4, num_key_value_heads=4, head_dim=size.vit_hidden // 4, position_embedding_size=512,
        patch_size=2 * size.grid, pooling_kernel_size=2 if size.grid < 8 else 3,
        use_clipped_linears=edge, standardize=not edge,
    )  # fmt: skip
    audio = dict(
        num_hidden_layers=1, hidden_size=32, num_attention_heads=2, output_proj_dims=48,
        subsampling_conv_channels=[128, 4],
    )  # fmt: skip
    keys = ("boi_token_id", "eoi_token_id", "image_token_id", "boa_token_id", "audio_token_id")
    config = hf.Gemma4Config(
        text_config=text, vision_config=vision, audio_config=audio if edge else None,
        eoa_token_index=tokenizer.eoa_token_id, video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        **{key: getattr(tokenizer, key) for key in keys},
    )  # fmt: skip
    template = chat_template("<|turn>ROLE\n", "<turn|>\n", {"image": "<|image|>"}, "{{- bos_token -}}")
    template = template.replace("~ role ~", "~ role | replace('assistant', 'model') ~")
    if not edge:  # The larger models' generation prompt ends in an empty thought, which no turn has.
        template += "{%- if add_generation_prompt -%}{{ '<|channel>thought\\n<channel|>' }}{%- endif -%}"
    cutting = {name: vision[name] for name in ("patch_size", "pooling_kernel_size")}
    images = hf.Gemma4ImageProcessor(max_soft_tokens=70, **cutting)  # The least that it takes.
    others = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    return config, hf.Gemma4Processor(*others, chat_template=template, image_seq_length=70)


def publish_gemma4(folder: Path) -> None:
    """As published, the global layers' heads have settings of their own, and layers that reuse keys have idle ones."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    text, attention = config["text_config"], "model.language_model.layers.{}.self_attn.{}.weight".format
    wide, kinds = next(iter(text.pop("per_layer_config").values())), text["layer_types"]
    text |= {"global_head_dim": wide["head_dim"], "num_global_key_value_heads": wide.get("num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(config))
    for layer in range(len(kinds) - text["num_kv_shared_layers"], len(kinds)):
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[attention(layer, name)] = layer * tensors[attention(kinds.index(kinds[layer]), name)]
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def randomize(model: hf.PreTrainedModel, seed: int, ranges: dict[str, tuple[float, float]] | None = None) -> None:
    """Overwrite every parameter, at a scale that keeps activations and attention logits near 1."""
    saved = model.state_dict()
    for name, param in (*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in saved)):
        rng = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
        if bounds := next((bounds for pattern, bounds in (ranges or {}).items() if re.search(pattern, name)), None):
            param.uniform_(*bounds, generator=rng)
        elif param.numel() == 1:  # A tanh gate.
            param.uniform_(0.3, 0.9, generator=rng)
        elif name.endswith(".bias"):
            param.normal_(0.0, 0.1, generator=rng)
        elif param.ndim == 1 and "norm" in name:
            param.uniform_(0.7, 1.5, generator=rng)
        elif any(key in name for key in ("class_embedding", "pos_embed", "positional_embedding", "position_embedding")):
            param.normal_(0.0, 0.5, generator=rng)
        else:
            fan_in = param[0].numel()
            if ".experts." in name:  # Stacked as (in, out) by Llama 4 and (out, in) by Qwen.
                fan_in = param.shape[1 if "feed_forward" in name else 2]
            param.normal_(0.0, fan_in**-0.5, generator=rng)


def transpose_experts(path: Path) -> None:
    """Rewrite Qwen experts from the (out, in) that save_pretrained wrote to the published (in, out)."""
    tensors = {
        name: tensor.mT.contiguous() if ".experts." in name else tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, metadata={"format": "pt"})


def make_checkpoint(family: str, out_dir: Path, size: str = "tiny", seed: int = 0) -> int:
    """Write the checkpoint and return its parameter count."""
    if family not in FAMILIES:
        raise ValueError(f"unknown family {family!r}; choose from {', '.join(FAMILIES)}")
    if family == "mllama":
        config, processor = build_mllama(SIZES[size])
    elif family.startswith("gemma4"):
        config, processor = build_gemma4(SIZES[size], edge=family == "gemma4_e", moe=family == "gemma4_moe")
    elif family == "smolvlm":
        config, processor = build_smolvlm(SIZES[size])
    elif family.startswith("qwen3_5"):
        config, processor = build_qwen3_5(SIZES[size], moe=family == "qwen3_5_moe")
    elif family.startswith("llama4"):
        config, processor = build_llama4(SIZES[size], maverick=family == "llama4_maverick")
    else:
        config, processor = build_qwen3_vl(SIZES[size], moe=family == "qwen3_vl_moe", tied=family == "qwen3_vl_tied")
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomize(
        model, seed, QWEN3_5_RANGES if family.startswith("qwen3_5") else GEMMA_RANGES if family in GEMMA else None
    )
    tokenizer = processor.tokenizer
    tokenizer.model_max_length = MAX_POSITIONS
    tokenizer.chat_template = processor.chat_template
    model.generation_config = hf.GenerationConfig(**control_ids(tokenizer))
    out_dir.mkdir(parents=True, exist_ok=True)
    model.save_pretrained(out_dir, save_original_format=not family.endswith("_moe"))
    if family.startswith("qwen3_5"):
        add_draft_layer(out_dir / "model.safetensors")
    if family == "qwen3_vl_moe":
        transpose_experts(out_dir / "model.safetensors")
    if family.startswith("gemma4"):
        publish_gemma4(out_dir)
    processor.save_pretrained(out_dir)
    return model.num_parameters()
