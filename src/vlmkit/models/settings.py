"""Read a Hugging Face config so that no setting is passed over in silence. Imports no torch."""

import difflib
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from vlmkit.config.shapes import Llama3Scaling, YarnScaling
from vlmkit.errors import InputError

# Bookkeeping and generation defaults that transformers writes into configs. None changes what a model computes.
_WITHOUT_EFFECT = """
    architectures model_type transformers_version dtype torch_dtype use_cache cache_implementation id2label label2id
    bos_token_id eos_token_id pad_token_id sep_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id
    return_dict output_attentions output_hidden_states output_router_logits output_scores chunk_size_feed_forward
    is_encoder_decoder is_decoder add_cross_attention cross_attention_hidden_size tie_encoder_decoder pruned_heads
    problem_type finetuning_task task_specific_params tokenizer_class prefix torchscript use_bfloat16 tf_legacy_loss
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    num_return_sequences return_dict_in_generate remove_invalid_values exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens max_position_embeddings for_llm_compressor unsloth_fixed unsloth_version
"""


class Settings:
    """One level of a config. Each setting is taken, required to have one value, or ignored by name."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{path.rstrip('.')} must be a mapping of settings")
        self._values = values
        self._path = path
        self._seen: set[str] = set()
        self._sections: list[Settings] = []

    def section(self, name: str) -> "Settings":
        self._seen.add(name)
        self._sections.append(Settings(self._values.get(name) or {}, f"{self._path}{name}."))
        return self._sections[-1]

    def get(self, name: str, default: Any = None) -> Any:
        """Return a setting, or the default where it is absent or null."""
        self._seen.add(name)
        return default if self._values.get(name) is None else self._values[name]

    def is_null(self, name: str) -> bool:
        self._seen.add(name)
        return name in self._values and self._values[name] is None

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            self.refuse(name, "must be a positive whole number")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
            self.refuse(name, "must be a number, zero or more")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, int):
            self.refuse(name, "must be true or false")
        return bool(value)

    def whole_numbers(self, name: str, default: list[int]) -> list[int]:
        values = self.get(name, default)
        if not isinstance(values, list) or not all(isinstance(value, int) and value >= 0 for value in values):
            self.refuse(name, "must be a list of whole numbers")
        return values

    def require(self, **supported: Any) -> None:
        for name, value in supported.items():
            if self.get(name, value) != value:
                self.refuse(name, f"is not implemented; only {value} is")

    def ignore(self, *names: str) -> None:
        self._seen.update(names)

    def refuse(self, name: str, reason: str) -> NoReturn:
        key = self._path + name
        raise InputError(f"{key}={self._values.get(name)} {reason}. To change it, set model.overrides.{key}")

    def finish(self) -> None:
        self.ignore(*_WITHOUT_EFFECT.split())
        for name, value in self._values.items():
            if name not in self._seen and value is not None and not str(name).startswith("_"):
                if nearest := difflib.get_close_matches(str(name), self._seen, n=1, cutoff=0.9):
                    raise InputError(f"{self._path}{name} is not a setting; did you mean {nearest[0]}?")
                self.refuse(name, "is not implemented; only null is")
        for section in self._sections:
            section.finish()


def rotary_settings(parent: Settings, default_theta: float) -> tuple[Settings, float]:
    """Return the rotary section and its base, from transformers 5's form or the older `rope_scaling`."""
    older, newer = parent.get("rope_scaling"), parent.get("rope_parameters")
    if older and newer:
        parent.refuse("rope_scaling", "stands beside rope_parameters; put its settings there, and make it null")
    rotary = parent.section("rope_scaling" if older else "rope_parameters")
    rotary.require(partial_rotary_factor=1.0)
    theta = rotary.number("rope_theta", parent.get("rope_theta", default_theta))
    if theta <= 1:
        rotary.refuse("rope_theta", "must be above 1")
    if parent.get("rope_theta", theta) != theta:
        parent.refuse("rope_theta", f"disagrees with the {theta:g} among the rotary settings")
    return rotary, theta


def rotary_scaling(rotary: Settings) -> Llama3Scaling | YarnScaling | None:
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind == "default":
        return None
    if kind not in ("llama3", "yarn"):
        rotary.refuse("rope_type", "is not implemented; only default, llama3 and yarn are")
    factor, original_length = rotary.number("factor"), rotary.size("original_max_position_embeddings")
    if factor < 1:
        rotary.refuse("factor", "must be at least 1")
    if kind == "llama3":
        return Llama3Scaling(
            factor, rotary.number("low_freq_factor"), rotary.number("high_freq_factor"), original_length
        )
    return YarnScaling(
        factor,
        original_length,
        attention_factor=rotary.number("attention_factor", 0.1 * math.log(factor) + 1),
        beta_fast=rotary.number("beta_fast", 32),
        beta_slow=rotary.number("beta_slow", 1),
        truncate=rotary.flag("truncate", True),
    )


def attention_heads(text: Settings) -> tuple[int, int]:
    heads = text.size("num_attention_heads")
    kv_heads = text.size("num_key_value_heads", heads)
    if heads % kv_heads:
        text.refuse("num_key_value_heads", f"does not divide the {heads} attention heads")
    return heads, kv_heads


def head_size(text: Settings, default: int) -> int:
    size = text.size("head_dim", default)
    if size % 2:
        text.refuse("head_dim", "must be even, for the rotary embedding")
    return size


def tower_width(vision: Settings, heads: int) -> int:
    width = vision.size("hidden_size")
    if width % (4 * heads):  # A 2D rotary embedding turns pairs of channels along each of two axes.
        vision.refuse("hidden_size", f"must be a multiple of 4 x {heads} heads")
    return width
