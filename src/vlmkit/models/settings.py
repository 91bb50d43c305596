"""Read a Hugging Face config as transformers does. Imports no torch.

A family takes or refuses each setting that changes what transformers computes, and the rest is left unread.
`tests/models/test_published_configs.py` holds each family to what transformers reads.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from vlmkit.base.errors import InputError
from vlmkit.config.schema import ParallelConfig
from vlmkit.specs.stack import Scaling


class Settings:
    """One level of a config, which notes what is read of it."""

    def __init__(self, values: Any, path: str = "", parent: "Settings | None" = None) -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{path.rstrip('.')} must be a mapping of settings")
        self._values = values
        self._path = path
        self.parent = parent or self
        self.keys_read: set[str] = parent.keys_read if parent else set()  # Dotted, and of all levels.

    def section(self, name: str) -> "Settings":
        return Settings(self.get(name) or {}, f"{self._path}{name}.", self)

    @property
    def values(self) -> dict[str, Any]:
        """All of them, of which none then counts as read."""
        return dict(self._values)

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def was_read(self, name: str) -> bool:
        return self._path + name in self.keys_read

    def spelling(self, name: str, alias: str) -> str:
        """Return which of a setting's two names counts. In transformers' `attribute_map`, the alias wins."""
        return alias if self.has(alias) else name

    def get(self, name: str, default: Any = None) -> Any:
        """Return a setting, or the default where it is absent or null."""
        self.keys_read.add(self._path + name)
        return self._values[name] if self.has(name) else default

    def is_null(self, name: str) -> bool:
        return self.get(name) is None and name in self._values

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
                self.refuse(name, f"is not implemented; only {'null' if value is None else value} is")

    def refuse(self, name: str, reason: str) -> NoReturn:
        key = self._path + name
        raise InputError(f"{key}={self._values.get(name)} {reason}. To change it, set model.overrides.{key}")


@dataclass(frozen=True)
class SmallSizes:
    """The least that a layout can divide, for `scale=tiny` and `verify`."""

    layers: int
    kv_heads: int
    ffn: int
    experts: int
    tower_heads: int

    @classmethod
    def for_layout(cls, parallel: ParallelConfig) -> Self:
        return cls(
            layers=sum(parallel.pp_layers or []) or max(4, parallel.pp * parallel.vpp),
            kv_heads=math.lcm(2, parallel.tp),
            ffn=32 * math.lcm(2, parallel.tp, parallel.etp or 1),
            experts=math.lcm(8, parallel.ep),
            tower_heads=math.lcm(4, parallel.encoder_tp or parallel.tp),
        )

    def text_settings(self) -> dict[str, int]:
        return {
            "vocab_size": 256 * self.kv_heads,
            "num_hidden_layers": self.layers,
            "hidden_size": 64,
            "num_attention_heads": 2 * self.kv_heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": 32,
            "intermediate_size": self.ffn,
        }


def check_loading(settings: Settings) -> None:
    """Refuse what makes transformers load or run any model in another way."""
    settings.require(quantization_config=None, configuration_files=None, is_encoder_decoder=False)
    if settings.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        settings.require(transformers_weights=None)
    if any(str(name).startswith(("AutoConfig", "AutoModel")) for name in settings.section("auto_map")._values):
        settings.refuse("auto_map", "names the model's own code, which is not implemented; only null is")


def check_decoder(text: Settings) -> None:
    """Refuse what transformers' masks and caches obey in any decoder, unless the family has read it."""
    plain: dict[str, Any] = {"quantization_config": None, "is_causal": True, "kv_sharing_modes": None}
    if not text.was_read("layer_types"):
        kinds = text.get("layer_types")
        if kinds is None:  # The cache then takes each layer's kind from these.
            plain |= {"sliding_window": None, "attention_chunk_size": None}
        elif not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            text.refuse("layer_types", "is not implemented; only full_attention is")
    if not text.was_read("per_layer_config") and text.get("per_layer_config"):
        text.require(per_layer_config=None)
    text.require(**{name: value for name, value in plain.items() if not text.was_read(name)})
    text.get("max_position_embeddings")  # It sets the default of data.max_sample_length.


def rotary_settings(parent: Settings, default_theta: float) -> tuple[Settings, float]:
    """Return the rotary section and its base, from transformers 5's form or the older `rope_scaling`, which wins."""
    rotary = parent.section("rope_scaling" if parent.get("rope_scaling") else "rope_parameters")
    holder = parent if parent.has("rope_theta") and not rotary.has("rope_theta") else rotary
    theta = holder.number("rope_theta", default_theta)
    if theta <= 1:
        holder.refuse("rope_theta", "must be above 1")
    newer = parent.get("rope_parameters")
    if isinstance(newer, Mapping) and newer.get("rope_theta") not in (None, theta):  # transformers would lose it.
        parent.refuse("rope_scaling", "stands beside rope_parameters; put its settings there, and make it null")
    return rotary, theta


def rotary_scaling(rotary: Settings, partial: bool = False) -> Scaling | None:
    kind, parent = rotary.get("rope_type") or rotary.get("type", "default"), rotary.parent
    if kind == "default":
        return None
    if kind not in ("llama3", "yarn"):
        rotary.refuse("rope_type", "is not implemented; only default, llama3 and yarn are")
    if not partial:
        (rotary if rotary.has("partial_rotary_factor") else parent).require(partial_rotary_factor=1.0)
    factor, length_key = rotary.number("factor"), "original_max_position_embeddings"
    if factor < 1:
        rotary.refuse("factor", "must be at least 1")
    length = (parent if parent.get(length_key) else rotary).size(length_key, parent.get("max_position_embeddings"))
    names = ["low_freq_factor", "high_freq_factor"]
    if kind == "yarn":
        optional = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow")
        names = [name for name in optional if rotary.get(name) is not None]
    truncate = [("truncate", rotary.flag("truncate", True))] if kind == "yarn" else []
    return Scaling(kind, length, (("factor", factor), *truncate, *((name, rotary.number(name)) for name in names)))


def attention_heads(text: Settings, heads: int = 32, kv_heads: int | None = None) -> tuple[int, int]:
    """The arguments are defaults, Llama's unless given. Null, or a default that cannot fit, is a KV head per head."""
    heads = text.size("num_attention_heads", heads)
    if not kv_heads or heads % kv_heads or text.is_null("num_key_value_heads"):
        kv_heads = heads
    kv_heads = text.size("num_key_value_heads", kv_heads)
    if heads % kv_heads:
        text.refuse("num_key_value_heads", f"does not divide the {heads} attention heads")
    return heads, kv_heads


def head_size(text: Settings, default: int) -> int:
    size = text.size("head_dim", default)
    if size % 2:
        text.refuse("head_dim", "must be even, for the rotary embedding")
    return size


def tower_width(vision: Settings, heads: int, default: int | None = None) -> int:
    width = vision.size("hidden_size", default)
    if width % (4 * heads):  # A 2D rotary embedding turns pairs of channels along each of two axes.
        vision.refuse("hidden_size", f"must be a multiple of 4 x {heads} heads")
    return width
