"""The lookup from a config's `model_type` to its family. Imports no torch."""

import inspect
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

from vlmkit.base.errors import InputError, alternatives
from vlmkit.config.keys import merged
from vlmkit.config.schema import ParallelConfig
from vlmkit.models.architecture import Architecture
from vlmkit.models.families.gemma4 import Gemma4Architecture
from vlmkit.models.families.llama4 import Llama4Architecture
from vlmkit.models.families.mllama import MllamaArchitecture
from vlmkit.models.families.qwen3_5 import Qwen3_5Architecture
from vlmkit.models.families.qwen3_vl import Qwen3VLArchitecture
from vlmkit.models.families.smolvlm import SmolVLMArchitecture
from vlmkit.models.settings import Settings, SmallSizes, check_decoder, check_loading

_ENTRY_POINTS = "vlmkit.families"
_DERIVED = ("head_dim", "layer_types", "per_layer_config")
# Any tower on any decoder: what transformers runs, and what only vlmkit does. Their family asks the others.
JOINED_TYPES = ("llava", "vlmkit_joined")
_JOINED = "vlmkit.models.joined:JoinedArchitecture"
_SHIPPED: list[type[Architecture]] = [
    Gemma4Architecture,
    Llama4Architecture,
    MllamaArchitecture,
    Qwen3VLArchitecture,
    Qwen3_5Architecture,
    SmolVLMArchitecture,
]
_FAMILIES = {model_type: family for family in _SHIPPED for model_type in family.model_types}  # Registering adds to it.


def register_family[T: type[Architecture]](family: T) -> T:
    """Have this process read configs of the class's `model_types` with it. It works as a decorator."""
    if not (isinstance(family, type) and issubclass(family, Architecture)):
        raise InputError(f"{family!r} is not a subclass of vlmkit.Architecture; register one")
    lacking = [name for name in ("model_types", "title", "prompt_format") if not hasattr(family, name)]
    if lacking or inspect.isabstract(family):
        raise InputError(f"{family.__name__} lacks {', '.join(lacking + sorted(family.__abstractmethods__))}; add them")
    if isinstance(family.model_types, str):
        raise InputError(f'{family.__name__}.model_types must be a tuple; write ("{family.model_types}",)')
    for model_type in family.model_types:
        if (taken := _known(model_type)) and taken.ships():
            raise InputError(f"{model_type} is the model_type of {taken.title}; give {family.__name__} its own")
    _FAMILIES.update(dict.fromkeys(family.model_types, family))
    return family


def is_only_registered_here(family: type[Architecture]) -> bool:
    return not family.ships() and not metadata.entry_points(group=_ENTRY_POINTS).names & set(family.model_types)


def _known(model_type: str) -> type[Architecture] | None:
    return pkgutil.resolve_name(_JOINED) if model_type in JOINED_TYPES else _FAMILIES.get(model_type)


def model_types() -> list[str]:
    return sorted([*_FAMILIES, *JOINED_TYPES])


def find_family(model_type: str) -> type[Architecture] | None:
    """An installed package's family is imported only when a config asks for it."""
    if not _known(model_type):
        for entry in metadata.entry_points(group=_ENTRY_POINTS, name=model_type):
            try:
                register_family(entry.load())
            except (ImportError, AttributeError) as error:
                raise InputError(f"the family {entry.value} cannot be imported ({error}); mend its package") from None
    return _known(model_type)


def read_architecture(config: Mapping[str, Any], origin: str = "model.architecture") -> Architecture:
    """`origin` is the file or key that messages name."""
    return _read(Settings(config), origin)


def keys_read(config: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys that count in this config, whether it has them or not."""
    settings = Settings(config)
    _read(settings, "model.architecture")
    return settings.keys_read


def _read(settings: Settings, origin: str) -> Architecture:
    if not (family := find_family(model_type := str(settings.get("model_type")))):
        raise InputError(f"{origin}: model_type is {model_type}; vlmkit trains {alternatives(model_types())}")
    try:
        check_loading(settings)
        architecture = family.read(settings)
        check_decoder(settings.section("text_config"))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    return architecture


def shrunk(config: Mapping[str, Any], parallel: ParallelConfig) -> dict[str, Any]:
    return _changed(config, read_architecture(config).small_settings(SmallSizes.for_layout(parallel), config))


def shallow(config: Mapping[str, Any], parallel: ParallelConfig) -> dict[str, Any]:
    """Return the config at its own widths, with few layers, experts and tokens."""
    architecture, layers = read_architecture(config), max(2, parallel.pp * parallel.vpp)
    sizes = replace(SmallSizes.for_layout(parallel), layers=layers)
    if experts := architecture.decoder.experts:
        sizes = replace(sizes, experts=min(experts.count, math.lcm(2 * experts.top_k, parallel.ep)))
    head = {"text_config": {"head_dim": architecture.decoder.head_dim}}
    return _changed(config, merged(head, architecture.shallow_settings(sizes, config)))


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name != "_name_or_path"}
    for section in ("text_config", "vision_config"):  # Some configs spell out what follows from the full sizes.
        values = config.get(section) or {}
        kept[section] = {name: values[name] for name in values if name not in _DERIVED}
    return merged(kept, changes)
