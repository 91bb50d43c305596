"""Any tower on any decoder, in the form and under the names of LLaVA. Imports no torch.

Each section of the config says by its `model_type` what it is: a CLIP or SigLIP tower, a Llama or Qwen3 text model, or
`FAMILY_vision` or `FAMILY_text`. That family then reads it, beside its own defaults for the other section. So a family
needs no code to lend its parts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from vlmkit.base.errors import InputError, alternatives
from vlmkit.config.keys import merged
from vlmkit.models.architecture import Architecture
from vlmkit.models.decoders import read_llama, read_qwen3
from vlmkit.models.family import JOINED_TYPES, find_family, model_types, read_architecture
from vlmkit.models.projectors import MlpProjector, Projector
from vlmkit.models.prompts.formats import LLAVA, NAFLEX_LLAVA, PromptFormat
from vlmkit.models.settings import Settings, SmallSizes
from vlmkit.models.towers import contrastive
from vlmkit.models.towers.siglip import small_siglip
from vlmkit.specs.stack import Decoder, DecoderNames

_LLAVA, _OURS = JOINED_TYPES
_TEXT, _VISION = "text_config", "vision_config"
_SUFFIXES = {_TEXT: "_text", _VISION: "_vision"}
TOWER, PROJECTOR = "vision_tower.vision_model", "multi_modal_projector"
DECODER = DecoderNames("language_model.model", "language_model.lm_head")
_TEXT_MODELS = {"llama": ("Llama", read_llama), "qwen3": ("Qwen3", read_qwen3)}
# What transformers' LLaVA computes rightly. It would leave out Gemma's logit cap and per-layer inputs.
_IN_LLAVA = {
    _VISION: (contrastive.CLIP, contrastive.SIGLIP),
    _TEXT: (*_TEXT_MODELS, "qwen3_vl_text", "qwen3_5_text", "llama4_text"),
}
_CONTROL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OF_A_WHOLE_MODEL = ("_name_or_path", "architectures", "transformers_version", "tie_word_embeddings")


@dataclass(frozen=True, kw_only=True)
class JoinedArchitecture(Architecture):
    model_types = JOINED_TYPES

    # A family's constants, which here follow from the parts.
    title: str = "LLaVA"  # type: ignore[misc]
    prompt_format: PromptFormat = LLAVA  # type: ignore[misc]

    @classmethod
    def read(cls, settings: Settings) -> Self:
        decoder, text_title = read_text(settings)
        if lender := _lender(settings, _VISION):
            own, prompt = lender.lent_projector()
            tower_title, token = f"{lender.title}'s tower", lender.image_token_id
            tower = replace(own.tower, published=TOWER)
            projector = replace(own, published=PROJECTOR, tower=tower, width=decoder.hidden)
        else:
            projector, prompt = _read_llava_projector(settings, decoder.hidden)
            tower_title = contrastive.TITLES[settings.section(_VISION).get("model_type")]
            token = settings.size(settings.spelling("image_token_index", "image_token_id"), 32000)
        title, in_llava = f"{tower_title} on {text_title}", _is_in_llava(settings.values)
        if not in_llava and settings.get("model_type") == _LLAVA:
            settings.refuse("model_type", f"would not run {title} rightly under transformers; it must be {_OURS}")
        extension = None if settings.get("model_type") == _LLAVA else f"class for {title}"
        return cls(projector.tower, projector, decoder, token, extension, title=title, prompt_format=prompt)

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text = sizes.text_settings() | {"hidden_size": 32 * sizes.kv_heads}  # Llama's heads must divide it.
        vision = small_siglip(self.tower, sizes)
        if isinstance(self.tower, contrastive.NaFlexTower):
            vision["num_patches"] = vision.pop("image_size")
        return {_TEXT: text, _VISION: vision} | _lenders_settings("small_settings", sizes, config)

    def shallow_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        return super().shallow_settings(sizes, config) | _lenders_settings("shallow_settings", sizes, config)

    def transformers_name(self, published: str) -> str:
        if published.startswith(DECODER.output_layer):
            return published.removeprefix("language_model.")
        return "model." + published.replace(DECODER.model, "language_model").replace(TOWER, "vision_tower")

    def respelled(self, config: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(self.tower, contrastive.SquareTower):
            return config
        return config | {"image_seq_length": self.tower.grid**2}


def read_text(settings: Settings) -> tuple[Decoder, str]:
    """Return the decoder of a joined config, and its title."""
    text = settings.section(_TEXT)
    tied = settings.flag("tie_word_embeddings", False) | text.flag("tie_word_embeddings", False)
    if lender := _lender(settings, _TEXT):
        if lender.decoder.cross_layers:
            raise InputError(f"{lender.title}'s decoder takes only its own family's tower; choose another part")
        return replace(lender.decoder, names=DECODER, tied=tied), f"{lender.title}'s decoder"
    if text.get("model_type") == "qwen3":  # Qwen3-VL, which shares its reader, ignores this.
        text.require(use_sliding_window=False)
    title, read = _TEXT_MODELS[text.get("model_type")]
    return read(text, DECODER, tied), title


def _read_llava_projector(settings: Settings, width: int) -> tuple[Projector, PromptFormat]:
    tower = contrastive.read_contrastive(settings.section(_VISION), TOWER)
    if settings.get("vision_feature_layer") not in (-1, tower.encoder.layers):
        settings.refuse("vision_feature_layer", "is not implemented; only -1 is, with fewer layers for an earlier one")
    strategy = _strategy(settings.section(_VISION).values)
    if settings.get("vision_feature_select_strategy", "default") != strategy:
        settings.refuse("vision_feature_select_strategy", f"is not implemented for this tower; only {strategy} is")
    settings.require(projector_hidden_act="gelu")
    projector = MlpProjector(PROJECTOR, tower, width, settings.flag("multimodal_projector_bias", True))
    return projector, LLAVA if isinstance(tower, contrastive.SquareTower) else NAFLEX_LLAVA


def _strategy(vision: Mapping[str, Any]) -> str:
    """LLaVA's default drops the first token, which only in CLIP is a class token."""
    return "default" if vision["model_type"] == contrastive.CLIP else "full"


def _is_in_llava(config: Mapping[str, Any]) -> bool:
    return all(config[section]["model_type"] in kinds for section, kinds in _IN_LLAVA.items())


def lending_family(kind: Any, section: str) -> type[Architecture] | None:
    """Return the family whose `section` has this model type."""
    model_type = str(kind).removesuffix(_SUFFIXES[section])
    return find_family(model_type) if model_type != kind and model_type not in JOINED_TYPES else None


def _stand_in(settings: Settings, section: str) -> tuple[type[Architecture], dict[str, Any]] | None:
    """Return the family that lends this section, and a config of it that has the section."""
    own, plain = settings.section(section), _TEXT_MODELS if section == _TEXT else contrastive.TITLES
    if (kind := str(own.get("model_type"))) in plain:
        return None
    if not (family := lending_family(kind, section)):
        lent = (name + _SUFFIXES[section] for name in model_types() if name not in JOINED_TYPES)
        own.refuse("model_type", f"is not implemented; only {alternatives([*plain, *lent])} is")
    own.require(**family.when_lent.get(section, {}))
    config = {**settings.values, "model_type": kind.removesuffix(_SUFFIXES[section]), _TEXT: {}, _VISION: {}}
    return family, family.joined(merged(config | {section: own.values}, family.when_lent))


def _lender(settings: Settings, section: str) -> Architecture | None:
    if not (found := _stand_in(settings, section)):
        return None
    family, stand_in = found[0], Settings(found[1])
    lender = family.read(stand_in)
    outer = [*lender.tower.outer_settings, *lender.prompt_format.token_settings] if section == _VISION else []
    settings.keys_read.update(key for key in stand_in.keys_read if key.startswith(f"{section}.") or key in outer)
    return lender


def _lenders_settings(method: str, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
    """A part shrinks as it does in its own family."""
    found = {section: each for section in _SUFFIXES if (each := _stand_in(Settings(config), section))}
    return {
        section: getattr(family.read(Settings(stand_in)), method)(sizes, stand_in)[section]
        for section, (family, stand_in) in found.items()
    }


def is_text_model(config: Mapping[str, Any]) -> bool:
    kind = str(config.get("model_type"))
    return kind in _TEXT_MODELS or bool(lending_family(kind, _TEXT))


def language_settings(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return what a joined config takes from that of a text model, or of a model with a tower."""
    kind = str(config.get("model_type"))
    if kind in JOINED_TYPES:
        return dict(config)
    if is_text_model(config):
        family = lending_family(kind, _TEXT)
        text = _part(config, kind) | dict(family.when_lent.get(_TEXT, {}) if family else {})
        return {_TEXT: text, "tie_word_embeddings": config.get("tie_word_embeddings") or False}
    if not find_family(kind):
        known = alternatives([*_TEXT_MODELS, *model_types()])
        raise InputError(f"{origin}: model_type is {kind}; a language part must be {known}")
    donor, text = read_architecture(config, origin), config.get(_TEXT) or {}
    kind = text["model_type"] if text.get("model_type") in _TEXT_MODELS else kind + _SUFFIXES[_TEXT]
    text = _part(text, kind) | dict(donor.when_lent.get(_TEXT, {}))
    return {_TEXT: text, "tie_word_embeddings": donor.decoder.tied}


def vision_settings(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return what a joined config takes from that of a CLIP or SigLIP model, or of a family's."""
    kind = str(config.get("model_type"))
    if vision := contrastive.tower_section(dict(config)):
        layers = vision.get("num_hidden_layers") or 12
        if isinstance(layers, int):  # As in LLaVA. The last layer has learnt to serve the one pooled vector.
            vision["num_hidden_layers"] = max(1, layers - 1)
        vision, outer = _part(vision, vision["model_type"]), {}
    elif find_family(kind):
        donor, vision = read_architecture(config, origin), config.get(_VISION) or {}
        if kind not in JOINED_TYPES:
            vision = _part(vision, kind + _SUFFIXES[_VISION]) | dict(donor.when_lent.get(_VISION, {}))
        keys = (*donor.tower.outer_settings, *donor.prompt_format.token_settings)
        outer = {key: config[key] for key in keys if key in config}
    else:
        known = alternatives(["clip", "siglip", "siglip2", *model_types()])
        raise InputError(f"{origin}: model_type is {kind}; a tower must come from {known}")
    if vision["model_type"] in contrastive.TITLES:
        outer |= {"vision_feature_layer": -1, "vision_feature_select_strategy": _strategy(vision)}
    return {_VISION: vision} | outer


def joined_config(language: Mapping[str, Any], vision: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the results of the two functions above. A joined language part keeps its token ids for a like tower."""
    config = {"model_type": None, **language, **vision}
    if _VISION in language:
        is_like = language[_VISION]["model_type"] == vision[_VISION]["model_type"]
        config = with_token_ids(config, language if is_like else vision)
    return config | {"model_type": _LLAVA if _is_in_llava(config) else _OURS}


def with_token_ids(config: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with the ids of the source's image tokens in place of its own, whose names may be others."""

    def is_id(key: str) -> bool:
        return key.endswith(("_token_id", "_token_index")) and key not in _CONTROL_IDS

    own = {key: value for key, value in config.items() if not is_id(key)}
    return own | {key: value for key, value in source.items() if is_id(key)}


def _part(section: Mapping[str, Any], kind: str) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in _OF_A_WHOLE_MODEL} | {"model_type": kind}
