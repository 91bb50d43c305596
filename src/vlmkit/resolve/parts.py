"""One config from the configs of a model's sources.

The result notes its sources under keys that start with `_`. A config that names a source there already holds that
source's settings, so a shipped recipe or a resolved config needs no download to know its shape.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.keys import merged
from vlmkit.config.schema import ModelConfig
from vlmkit.job.sources import (
    PARTS_NOTE,
    SOURCE_KEYS,
    ModelSource,
    checked_source,
    load_tokenizer,
    named_parts,
    source_config,
    source_of,
)
from vlmkit.models import joined
from vlmkit.models.architecture import Architecture
from vlmkit.models.donors import read_donor
from vlmkit.models.family import JOINED_TYPES, find_family, read_architecture
from vlmkit.resolve.refusals import refuse_misspelt, refuse_quantized, refuse_unread

TOKENIZER_NOTE = "_tokenizer"
_OWN, _PARTS = "model.architecture", "the model's parts"

_Settings = Mapping[str, Any]


def assembled(
    model: ModelConfig,
    fresh: _Settings,
    known: _Settings,
    overrides: _Settings,
    check_projector: bool = True,
    used: Collection[str] = SOURCE_KEYS,
) -> dict[str, Any]:
    """`fresh` is the shape of the parts with no source, and `known` a config that may hold some sources' settings.

    Only the sources whose keys are `used` will give weights.
    """
    named, noted = named_parts(model), known.get(PARTS_NOTE) or {}
    parts: dict[str, str | None] = {part: source.name for part, source in named.items()}
    base, origin = fresh, _OWN
    if model.pretrained:
        if known.get("_name_or_path") == model.pretrained and all(parts.get(part) == noted[part] for part in noted):
            base, parts = known, noted | parts
        else:
            base, origin = source_config(source_of(model, "pretrained"))
    donors = {
        part: (known, _OWN) if noted.get(part) == source.name else source_config(source)
        for part, source in named.items()
    }
    for part, source in named.items():
        refuse_quantized(source, donors[part][0])
    if model.pretrained:
        refuse_quantized(source_of(model, "pretrained"), merged(base, overrides))
    if not base and not {"language", "vision"} <= named.keys():
        if lacking := [part for part in ("language", "vision") if part not in named and named.keys() - {"projector"}]:
            raise InputError(f"the model has no {lacking[0]} part; add model.{lacking[0]}_from=FOLDER or HUB_ID")
        raise InputError(
            "the recipe names no model; add model.pretrained=FOLDER, or pick one such as model=qwen3_vl_2b"
        )
    settings, replaced = _without_notes(base), "language" in named or "vision" in named
    if replaced:
        language, vision = donors.get("language", (base, origin)), donors.get("vision", (base, origin))
        settings, tokens_key = _joined(language, vision), "language_from" if "language" in named else "pretrained"
        if getattr(model, tokens_key) and tokens_key in used:
            source = source_of(model, "processor" if model.processor else tokens_key)
            settings = _with_image_tokens(settings, language, source)
        if "language" in named and language[0] is known and TOKENIZER_NOTE in known:
            settings.setdefault(TOKENIZER_NOTE, known[TOKENIZER_NOTE])
    before, settings = settings, merged(settings, overrides)
    architecture = read_architecture(settings, _PARTS if replaced else origin)
    refuse_unread(settings, overrides, before, "model.overrides")
    if not model.pretrained:
        refuse_misspelt(settings, _of_fresh_parts(before, named))

    if "projector" in named:
        if not check_projector:
            del parts["projector"]  # The note would say that it fits.
        elif misfit := _projector_misfit(read_architecture(*donors["projector"]), architecture):
            raise InputError(
                f"{named['projector']} does not fit the other parts: {misfit}. Drop the key to start it fresh"
            )
    elif (
        model.pretrained
        and replaced
        and (not _is_whole(base) or _projector_misfit(read_architecture(base, origin), architecture))
    ):
        parts["projector"] = None
    notes = {"_name_or_path": model.pretrained, PARTS_NOTE: parts}
    return settings | {key: note for key, note in notes.items() if note}


def without_source(known: _Settings, name: str) -> dict[str, Any]:
    """Return the config without its claim to hold this source's settings."""
    parts = {part: source for part, source in (known.get(PARTS_NOTE) or {}).items() if source != name}
    return {key: value for key, value in known.items() if (key, value) != ("_name_or_path", name)} | {PARTS_NOTE: parts}


def _without_notes(settings: _Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not str(key).startswith("_")}


def _of_fresh_parts(settings: _Settings, named: Collection[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if ("vision" if key == "vision_config" else "language") not in named
    }


def _joined(language: tuple[_Settings, str], vision: tuple[_Settings, str]) -> dict[str, Any]:
    """Return a config of the tower's family if that can hold the decoder, and else one of any tower on any decoder."""
    text, kind = _without_notes(language[0]), str(vision[0].get("model_type"))
    any_on_any = joined.joined_config(joined.language_settings(text, language[1]), joined.vision_settings(*vision))
    for each in (language, vision):  # What is wrong with a part is said of its own file.
        read_donor(*each)
    if kind in JOINED_TYPES or not (family := find_family(kind)):
        return any_on_any
    if not (settings := text if text.get("model_type") in family.model_types else family.around_text_model(text)):
        return any_on_any
    outer = read_architecture(*vision).tower.outer_settings
    settings = {key: value for key, value in settings.items() if key not in outer or key in vision[0]}
    of_tower = {key: vision[0][key] for key in outer if key in vision[0]}
    return family.joined(settings | of_tower | {"vision_config": vision[0].get("vision_config") or {}})


def _with_image_tokens(settings: _Settings, language: tuple[_Settings, str], source: ModelSource) -> dict[str, Any]:
    """Add the tokens of the tower's prompt format, unless the language part comes from a model that has them."""
    architecture = read_architecture(settings, _PARTS)
    prompt, decoder = architecture.prompt_format, architecture.decoder
    if _is_whole(language[0]) and (own := read_architecture(*language)).prompt_format == prompt:
        if settings["model_type"] == language[0]["model_type"]:
            return dict(settings)
        return joined.with_token_ids(settings, {**language[0], next(iter(prompt.token_settings)): own.image_token_id})
    from vlmkit.models.prompts.extension import extend_tokenizer, token_settings  # It imports transformers.

    tokenizer = load_tokenizer(replace(source, name=checked_source(source.key, source.name)))
    change = extend_tokenizer(tokenizer, prompt)
    kv_heads = settings["text_config"].get("num_key_value_heads") or decoder.heads
    try:
        ids, rows = token_settings(tokenizer, prompt, decoder.vocab, kv_heads)
    except InputError as error:
        raise InputError(f"{language[1]}: {error}") from None
    by_token = ["vocab_size", *(key for key in settings["text_config"] if key.startswith("vocab_size"))]
    grown = merged(settings, {"text_config": dict.fromkeys(by_token, rows)})
    return joined.with_token_ids(grown, ids) | ({TOKENIZER_NOTE: change} if change else {})


def _is_whole(config: _Settings) -> bool:
    """Whether it is of a model with a tower and a decoder."""
    return bool(find_family(str(config.get("model_type"))))


def _projector_misfit(donor: Architecture, architecture: Architecture) -> str | None:
    theirs, ours = (
        {weight.name: list(weight.shape) for weight in each.weights.values() if weight.part == "projector"}
        for each in (donor, architecture)
    )
    name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)
    return name and f"its {name} is {theirs.get(name, 'missing')}, where they need {ours.get(name, 'none')}"
