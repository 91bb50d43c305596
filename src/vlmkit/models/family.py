"""What a family supplies, and the lookup from a config's `model_type` to its family. Imports no torch."""

import importlib
import inspect
import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlmkit.base.errors import InputError, alternatives
from vlmkit.config.keys import merged
from vlmkit.config.sections.parallel import ParallelConfig
from vlmkit.models.settings import Settings, check_decoder, check_loading
from vlmkit.specs.shapes import DecoderShape, TowerShape
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
    from vlmkit.models.costs import ImageCosts
    from vlmkit.models.text_models import TextModels
    from vlmkit.models.vision_language import VisionLanguageModel

_ENTRY_POINTS = "vlmkit.families"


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


@dataclass(frozen=True)
class Architecture(ABC):
    """A family's reading of one config. Subclass it in `config.py` of a folder beside this file, or register it."""

    model_types: ClassVar[tuple[str, ...]]
    title: ClassVar[str]
    token_settings: ClassVar[dict[str, str]]  # The config's keys for token ids, with each token's spelling.
    # Patterns of config keys that do nothing in this family, and why.
    idle_keys: ClassVar[dict[str, str]] = {"data.video_*": "this model takes no video"}

    decoder: DecoderShape
    tower: TowerShape
    image_token_id: int

    @classmethod
    @abstractmethod
    def read(cls, settings: Settings) -> Self: ...

    @abstractmethod
    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the changes to `config` that make it small and keep each of its features."""

    @abstractmethod
    def list_weights(self) -> Iterator[Weight]: ...

    @abstractmethod
    def tower_split_sizes(self) -> dict[str, int]:
        """Return the sizes outside the tower's layers that `encoder_tp` must divide, by what a message calls them."""

    @abstractmethod
    def costs_class(self) -> "type[ImageCosts]": ...

    @abstractmethod
    def model_class(self) -> "type[VisionLanguageModel]": ...

    @abstractmethod
    def task_encoder_class(self) -> "type[ChatTaskEncoder]": ...

    @property
    def beyond_transformers(self) -> str | None:
        """The feature, if any, that transformers' model of this family lacks."""
        return None

    def transformers_name(self, published: str) -> str:
        """Return what transformers calls a published tensor once it has loaded it."""
        return published

    @classmethod
    def joined(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Return a config whose tower is another model's, with the projector's widths made to fit."""
        return config

    @classmethod
    def text_models(cls) -> "TextModels | None":
        """How a model without vision becomes this family's language part, if one can."""
        return None

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {weight.key: weight for weight in self.list_weights()}

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values())


@cache
def _families() -> dict[str, type[Architecture]]:
    """Those that ship. Registering adds to the result."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.ispkg:
            importlib.import_module(f"{__package__}.{module.name}.config")
    families: list[Any] = [family for family in Architecture.__subclasses__() if _ships(family)]
    return {model_type: family for family in families for model_type in family.model_types}


def _ships(family: type[Architecture]) -> bool:
    return family.__module__.startswith(f"{__package__}.")


def register_family[T: type[Architecture]](family: T) -> T:
    """Have this process read configs of the class's `model_types` with it. It works as a decorator."""
    if not (isinstance(family, type) and issubclass(family, Architecture)):
        raise InputError(f"{family!r} is not a subclass of vlmkit.Architecture; register one")
    lacking = [name for name in ("model_types", "title", "token_settings") if not hasattr(family, name)]
    if lacking or inspect.isabstract(family):
        raise InputError(f"{family.__name__} lacks {', '.join(lacking + sorted(family.__abstractmethods__))}; add them")
    if isinstance(family.model_types, str):
        raise InputError(f'{family.__name__}.model_types must be a tuple; write ("{family.model_types}",)')
    for model_type in family.model_types:
        if (taken := _families().get(model_type)) and _ships(taken):
            raise InputError(f"{model_type} is the model_type of {taken.title}; give {family.__name__} its own")
    _families().update(dict.fromkeys(family.model_types, family))
    return family


def is_only_registered_here(family: type[Architecture]) -> bool:
    return not _ships(family) and not metadata.entry_points(group=_ENTRY_POINTS).names & set(family.model_types)


def _family(model_type: str, origin: str) -> type[Architecture]:
    """An installed package's family is imported only when a config asks for it."""
    if model_type not in _families():
        for entry in metadata.entry_points(group=_ENTRY_POINTS, name=model_type):
            try:
                register_family(entry.load())
            except (ImportError, AttributeError) as error:
                raise InputError(f"the family {entry.value} cannot be imported ({error}); mend its package") from None
    if model_type not in _families():
        raise InputError(f"{origin}: model_type is {model_type}; vlmkit trains {alternatives(sorted(_families()))}")
    return _families()[model_type]


def read_architecture(config: Mapping[str, Any], origin: str = "model.architecture") -> Architecture:
    """`origin` is the file or key that messages name."""
    return _read(Settings(config), origin)


def keys_read(config: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys that count in this config, whether it has them or not."""
    settings = Settings(config)
    _read(settings, "model.architecture")
    return settings.keys_read


def _read(settings: Settings, origin: str) -> Architecture:
    family = _family(str(settings.get("model_type")), origin)
    try:
        check_loading(settings)
        architecture = family.read(settings)
        check_decoder(settings.section("text_config"))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    return architecture


def shrunk(config: Mapping[str, Any], parallel: ParallelConfig) -> dict[str, Any]:
    changes = read_architecture(config).small_settings(SmallSizes.for_layout(parallel), config)
    kept = {name: value for name, value in config.items() if name != "_name_or_path"}
    for section in ("text_config", "vision_config"):  # Some configs spell out what follows from the full sizes.
        values = config.get(section) or {}
        kept[section] = {name: values[name] for name in values if name not in ("head_dim", "layer_types")}
    return merged(kept, changes)
