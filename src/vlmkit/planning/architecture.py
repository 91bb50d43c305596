"""Settle a job's architecture from where its weights come from."""

from pathlib import Path
from typing import Any

from vlmkit.config.compose import with_keys
from vlmkit.config.keys import merged
from vlmkit.config.schema import Config
from vlmkit.config.sections.model import ModelConfig
from vlmkit.errors import InputError
from vlmkit.models.family import Architecture, read_architecture, shrunk
from vlmkit.planning.sources import checked_source, pretrained_config

# Of the model group: those that name a folder or a hub id.
WEIGHT_KEYS = ("pretrained", "language_from", "vision_from", "projector_from")
SOURCE_KEYS = (*WEIGHT_KEYS, "processor")


def has_weights(model: ModelConfig) -> bool:
    return bool(model.pretrained)


def is_on_hub(model: ModelConfig) -> bool:
    return not Path(model.pretrained or "/").is_absolute()


def start_fresh(model: ModelConfig) -> None:
    for key in SOURCE_KEYS:
        setattr(model, key, None)


def settle_architecture(config: Config, typed: dict[str, Any], download: bool) -> Architecture:
    model, origin = config.model, "model.architecture"
    if model.pretrained:
        model.pretrained = checked_source("model.pretrained", model.pretrained)
        keeps_weights = config.scale == "full" or "model.pretrained" in typed
        if keeps_weights and any(key.startswith("model.architecture") for key in typed):
            raise InputError("model.pretrained sets the architecture; change a setting with model.overrides.NAME")
        known = (model.architecture or {}).get("_name_or_path") == model.pretrained
        if not known or (download and not config.resolved_format):
            settings, origin = pretrained_config(model.pretrained)
            model.architecture = settings | {"_name_or_path": model.pretrained}
    if not model.architecture:
        raise InputError(
            "the recipe names no model; add model.pretrained=FOLDER, or pick one such as model=qwen3_vl_2b"
        )
    model.architecture, model.overrides = merged(model.architecture, model.overrides or {}), None
    return read_architecture(model.architecture, origin)


def small_architecture(config: Config, typed: dict[str, Any]) -> dict[str, Any]:
    """Typed settings of the architecture win here too."""
    small = Config()
    small.model.architecture = shrunk(config.model.architecture or {}, config.parallel)
    model = with_keys(small, {key: value for key, value in typed.items() if key.startswith("model.")}).model
    return merged(model.architecture or {}, model.overrides or {})
