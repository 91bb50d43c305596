"""What a folder holds that gives a model one of its parts. Imports no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vlmkit.base.errors import InputError
from vlmkit.models import joined
from vlmkit.models.architecture import Architecture
from vlmkit.models.family import JOINED_TYPES, read_architecture
from vlmkit.models.settings import Settings, check_decoder, check_loading
from vlmkit.models.towers.contrastive import read_contrastive, tower_section
from vlmkit.specs.stack import Block, DecoderNames
from vlmkit.weights.table import Weight

# Early checkpoints hold the rotary's frequencies, which transformers also ignores.
_BUFFERS = "*.rotary_emb.inv_freq"


class Donor(NamedTuple):
    tables: list[dict[str, Weight]]  # Its weights by our keys, once for each way in which folders spell their names.
    spare_globs: tuple[str, ...]  # What else it may hold.
    adjacent_pairs: bool = False  # Of its decoder's rotary.


def read_donor(config: Mapping[str, Any], origin: str) -> Donor:
    try:
        if vision := tower_section(dict(config)):
            return _tower(Settings(vision))
        if joined.is_text_model(config):
            return _text_model(config, origin)
    except InputError as error:  # Overrides reach the joined config only.
        raise InputError(f"{origin}: {str(error).replace('text_config.', '').partition('. To change it')[0]}") from None
    return donor_of(read_architecture(config, origin))


def donor_of(architecture: Architecture) -> Donor:
    return Donor([architecture.weights], architecture.carried_globs, architecture.decoder.rotary.adjacent_pairs)


def is_foreign(config: Mapping[str, Any], architecture: Architecture) -> bool:
    """Whether a part from a model of this config may have other names or sizes than the architecture gives it."""
    return config.get("model_type") not in set(architecture.model_types) - set(JOINED_TYPES)


def _tower(vision: Settings) -> Donor:
    """transformers 5 saves a tower that is alone without the module around it."""
    table, module = _table(read_contrastive(vision, "vision_model").blocks()), "vision_model."
    alone = {
        key: replace(weight, published=tuple(name.removeprefix(module) for name in weight.published))
        for key, weight in table.items()
    }
    return Donor([table, alone], ("*",))


def _text_model(config: Mapping[str, Any], origin: str) -> Donor:
    check_loading(Settings(config))
    settings = Settings(joined.language_settings(config, origin))
    decoder, _ = joined.read_text(settings)
    check_decoder(settings.section("text_config"))
    family = joined.lending_family(config["model_type"], "text_config")
    tables = [_table(replace(decoder, names=DecoderNames(name)).blocks()) for name in ("model", "model.language_model")]
    return Donor(tables, (_BUFFERS, *(family.carried_globs if family else ())), decoder.rotary.adjacent_pairs)


def _table(blocks: Iterable[Block]) -> dict[str, Weight]:
    return {weight.key: weight for block in blocks for weight in block.weights}
