"""Refuse a quantized checkpoint, and name the model to use in its place."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.job.sources import ModelSource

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
