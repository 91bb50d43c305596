"""Refuse a quantized checkpoint, and a user's own setting that nothing reads. A published one is carried along."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError, alternatives
from vlmkit.job.sources import ModelSource
from vlmkit.models.family import keys_read

# From the first word that names a method or a number format, as in -unsloth-bnb-4bit or -quantized.w4a16.
_SUFFIX = re.compile(
    r"[-_.](unsloth|bnb|awq|gptq|mlx|quantized|(nv|mx)?fp[48]|nf4|int[48]|[2-8]-?bits?|w\d+a\d+)([-_.].*)?$", re.I
)
# Others quantize these models under their own names, and do not publish the originals.
_PUBLISHERS = {
    r"Qwen[\d.]+(-VL)?-[\d.]+B(-A\d+B)?(-Instruct|-Thinking)?": "Qwen",
    r"Llama-[\d.]+(-Scout|-Maverick)?-\d+B(-\d+E|-Vision)?(-Instruct)?": "meta-llama",
    r"Smol(VLM|LM)2?(-[\d.]+[MB])?(-Video)?(-Instruct|-Base)?": "HuggingFaceTB",
}


def refuse_quantized(source: ModelSource, config: Mapping[str, Any]) -> None:
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, Mapping)]
    for quantization in filter(None, (level.get("quantization_config") for level in levels)):
        method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
        original = _original(source.name) or _noted_original(config)
        advice = f"probably {source.key}={original}" if original else "which its model card should name"
        raise InputError(
            f"{source} is quantized ({method or 'quantization_config'}), and vlmkit reads only plain weights.\n"
            f"Use the model that it was made from, {advice}"
        )


def _original(name: str) -> str | None:
    path = Path(name)
    plain = _SUFFIX.sub("", path.name)
    if plain == path.name:
        return None
    if path.is_absolute() and (path.parent / plain).is_dir():
        return str(path.parent / plain)
    for pattern, publisher in _PUBLISHERS.items():
        if re.fullmatch(pattern, plain):
            return f"{publisher}/{plain}"
    return None if path.is_absolute() else f"{path.parent}/{plain}"


def _noted_original(config: Mapping[str, Any]) -> str | None:
    """transformers 4 notes the model that the quantizer loaded."""
    name = str(config.get("_name_or_path"))
    return (_original(name) or name) if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) else None


def refuse_unread(config: Mapping[str, Any], changes: Mapping[str, Any], before: Mapping[str, Any], key: str) -> None:
    """`config` is `before` with `changes`, which were set under `key`. They may repeat or clear any of its settings."""
    read, held = keys_read(config), dict(_leaves(before))
    for name, value in _leaves(changes):
        if name in read or name.startswith("_") or (name in held and value in (None, held[name])):
            continue
        likely = sorted(known for known in read if _last(known) == _last(name)) or _near(name, read, cutoff=0.7)
        advice = f"did you mean {alternatives(likely)}?" if likely else "remove it"
        raise InputError(f"{key}.{name}={value} has no effect on this model; {advice}")


def refuse_misspelt(config: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    """`written` may have been pasted from a config.json, so only near misses are refused."""
    read = keys_read(config)
    for name, _ in _leaves(written):
        if name not in read and (likely := _near(name, read, cutoff=0.9)):
            raise InputError(f"model.architecture.{name} is not a setting; did you mean {likely[0]}?")


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        yield f"{prefix}{name}", value


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _near(name: str, read: set[str], cutoff: float) -> list[str]:
    """Return the nearest spelling of the first word of `name` that is not read, if there is one."""
    section, _, last = name.rpartition(".")
    if section and section not in read:
        return _near(section, read, cutoff)
    beside = [_last(known) for known in read if known.rpartition(".")[0] == section]
    return difflib.get_close_matches(last, beside, n=1, cutoff=cutoff)
