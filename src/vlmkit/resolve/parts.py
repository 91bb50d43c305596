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
from vlmkit.job.sources import PARTS_NOTE, checked_source, load_tokenizer, named_parts, source_config, source_of
from vlmkit.models.architecture import Architecture
from vlmkit.models.family import read_architecture
from vlmkit.resolve.refusals import refuse_misspelt, refuse_quantized, refuse_unread

TOKENIZER_NOTE = "_tokenizer"
_OWN = "model.architecture"

_Settings = Mapping[str, Any]


def assembled(
    model: ModelConfig, fresh: _Settings, known: _Settings, overrides: _Settings, check_projector: bool = True
) -> dict[str, Any]:
    """`fresh` is the shape of the parts with no source, and `known` a config that may hold some sources' settings."""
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
        raise InputError(
            "the recipe names no model; add model.pretrained=FOLDER, or pick one such as model=qwen3_vl_2b"
        )
    settings, replaced = _without_notes(base), "language" in named or "vision" in named
    if replaced:
        language, vision = donors.get("language", (base, origin)), donors.get("vision", (base, origin))
        settings = _joined(model, language, vision)
        if "language" in named and language[0] is known and TOKENIZER_NOTE in known:
            settings[TOKENIZER_NOTE] = known[TOKENIZER_NOTE]
    before, settings = settings, merged(settings, overrides)
    architecture = read_architecture(settings, "the model's parts" if replaced else origin)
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
    elif model.pretrained and replaced and _projector_misfit(read_architecture(base, origin), architecture):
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


def _joined(model: ModelConfig, language: tuple[_Settings, str], vision: tuple[_Settings, str]) -> dict[str, Any]:
    """All but the tower's section goes with the language part: the kind of decoder, its token ids and its tying."""
    family, settings = type(read_architecture(*vision)), _without_notes(language[0])
    model_type = settings.get("model_type")
    if model_type not in family.model_types:
        text_models = family.text_models()
        if not text_models or model_type not in text_models.model_types:
            taken = (*family.model_types, *(text_models.model_types if text_models else ()))
            raise InputError(
                f"the language part ({language[1]}) has model_type {model_type}, and the tower ({vision[1]}) is of "
                f"{family.title}, which takes {' or '.join(taken)}; choose another part, or a recipe of its family"
            )
        source = source_of(model, "processor" if model.processor else "language_from")
        tokenizer = load_tokenizer(replace(source, name=checked_source(source.key, source.name)))
        change = text_models.extend_tokenizer(tokenizer)
        try:
            settings = text_models.family_config(settings, tokenizer) | {TOKENIZER_NOTE: change}
        except InputError as error:  # Overrides reach the joined config only.
            raise InputError(f"{language[1]}: {str(error).partition('. To change it')[0]}") from None
    return family.joined(settings | {"vision_config": vision[0].get("vision_config")})


def _projector_misfit(donor: Architecture, architecture: Architecture) -> str | None:
    theirs, ours = (
        {weight.name: list(weight.shape) for weight in each.weights.values() if weight.part == "projector"}
        for each in (donor, architecture)
    )
    name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)
    return name and f"its {name} is {theirs.get(name, 'missing')}, where they need {ours.get(name, 'none')}"
