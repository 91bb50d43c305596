"""Settle a job's architecture from where its weights come from."""

from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.compose import with_keys
from vlmkit.config.schema import Config
from vlmkit.config.sections.model import ModelConfig
from vlmkit.job.sources import PARTS_NOTE, SOURCE_KEYS, WEIGHT_KEYS, checked_source
from vlmkit.models.family import Architecture, read_architecture, shrunk
from vlmkit.resolve.parts import assembled, without_source
from vlmkit.resolve.revisions import drop_unused_commits, pin_commits, recall_commits

# What each source decides, so that typing it would have no effect.
_SET_BY = {
    "pretrained": "model.architecture",
    "language_from": "model.architecture.text_config",
    "vision_from": "model.architecture.vision_config",
}


def is_on_hub(model: ModelConfig) -> bool:
    return any(not Path(getattr(model, key) or "/").is_absolute() for key in SOURCE_KEYS)


def start_fresh(model: ModelConfig) -> None:
    for key in SOURCE_KEYS:
        setattr(model, key, None)


def settle_architecture(config: Config, typed: dict[str, Any], download: bool) -> Architecture:
    model, own = config.model, config.model.architecture or {}
    if not isinstance(own.get(PARTS_NOTE) or {}, dict):
        raise InputError(f"model.architecture.{PARTS_NOTE} must map parts to their sources; remove it")
    known, noted = own, [own.get("_name_or_path"), *(own.get(PARTS_NOTE) or {}).values()]
    used = [key for key in SOURCE_KEYS if config.scale == "full" or f"model.{key}" in typed]
    for key in filter(vars(model).get, SOURCE_KEYS):
        if key in used or (key in WEIGHT_KEYS and getattr(model, key) not in noted):
            setattr(model, key, checked_source(f"model.{key}", getattr(model, key)))
    recorded = (model.commits or {}).get(str(model.pretrained))
    recall_commits(config, typed)
    for key in filter(vars(model).get, WEIGHT_KEYS):
        is_used, has_moved = key in used, key == "pretrained" and recorded not in (None, model.revision)
        if is_used and download and (has_moved or not config.resolved_format):  # The source has the last word.
            known = without_source(known, getattr(model, key))
        if is_used and key in _SET_BY and any(word.startswith(_SET_BY[key]) for word in typed):
            raise InputError(f"model.{key} sets {_SET_BY[key]}; change a setting with model.overrides.NAME")
    # At scale=tiny a projector has to fit the shrunk parts, and `small_architecture` sees to that.
    model.architecture = assembled(model, own, known, model.overrides or {}, check_projector=config.scale == "full")
    model.overrides = None
    pin_commits(model, used, ask=download)
    return read_architecture(model.architecture)


def small_architecture(config: Config, typed: dict[str, Any]) -> dict[str, Any]:
    """Shrink the parts that have no source. Typed settings of the architecture win here too."""
    drop_unused_commits(config.model)
    full, small = config.model.architecture or {}, Config()
    small.model.architecture = shrunk(full, config.parallel)
    model = with_keys(small, {key: value for key, value in typed.items() if key.startswith("model.")}).model
    return assembled(config.model, model.architecture or {}, full, model.overrides or {})
