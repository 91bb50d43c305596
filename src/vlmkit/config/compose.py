"""Compose a recipe, presets and typed keys over the schema, with Hydra."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlmkit.base.errors import InputError, alternatives
from vlmkit.config import files
from vlmkit.config.keys import AUTO_BATCH, SECTIONS, check_value, flatten, kind_of, merged
from vlmkit.config.overrides import Overrides
from vlmkit.config.schema import CONFIG_FORMAT, Config

_NAMING_A_MODEL = ("pretrained", "language_from", "vision_from", "architecture")
# What picking a preset puts back to the default, where that is not its whole group.
_RESET_BY_PRESET = {
    "data": ("train", "blend", "val", "val_fraction", "media_root"),
    "model": (*_NAMING_A_MODEL, "projector_from", "processor", "revision", "revision_name", "commits"),
}
# What a recipe would have set.
_CHOSEN_WITHOUT_RECIPE = (
    *("name", "sized_for.nodes", "sized_for.devices", "parallel.auto", "freeze.vision", "freeze.projector", "optim.lr"),
    *("data.max_sample_length", "data.seq_length", "train.epochs", "train.global_batch"),
    *("plan.row_tokens", "plan.sample_tokens", "plan.image_share"),
)

Layer = dict[str, Any]


def compose(overrides: Overrides) -> Config:
    """Later layers win: the schema, the recipe's defaults, the recipe, typed presets, typed keys."""
    recipe, layers = overrides.recipe or "the command", recipe_layers(overrides.recipe) if overrides.recipe else []
    presets = [
        layer
        for group, name in overrides.presets.items()
        for layer in _preset_layers(group, files.find(group, name), ())
    ]
    given = {key: value for layer in presets for key, value in flatten(layer)} | overrides.keys
    layers += presets
    stated = {key: value for layer in layers for key, value in flatten(layer)} | given
    for layer in layers:
        if AUTO_BATCH in flatten(layer):
            del layer["train"]["global_batch"]

    # A flat defaults list, because in Hydra's own order a recipe's keys would beat a preset typed after it.
    store = ConfigStore.instance()
    names = [f"vlmkit_layer_{index}" for index in range(len(layers) + 1)]
    try:
        for name, node in zip(names, [Config, *layers], strict=True):
            store.store(name=name, node=node)
        store.store(name="vlmkit", node={"defaults": [*names, "_self_"]})
        with hydra.initialize(version_base=None):
            composed = hydra.compose("vlmkit")
        config = _with_keys(composed, dict(pair for pair in overrides.keys.items() if pair != AUTO_BATCH))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"{recipe}: {' '.join(str(error).splitlines()[:2])}") from None
    if (config.resolved_format or 0) > CONFIG_FORMAT:
        raise InputError(f"{recipe} was written by a newer vlmkit; upgrade to read it")
    for key, value in flatten(dataclasses.asdict(config)):
        check_value(key, value)
    if overrides.recipe is None:
        if not any(getattr(config.model, key) for key in _NAMING_A_MODEL):
            raise InputError(
                "no recipe or model was given; add model.pretrained=HUB_ID or FOLDER, recipe=NAME "
                "(`vlmkit recipes` lists them) or recipe=FILE.yaml"
            )
        config.choose = list(_CHOSEN_WITHOUT_RECIPE)
    _leave_to_user(config, given)
    if AUTO_BATCH in stated.items():
        config.choose.append(AUTO_BATCH[0])
    return config


def _leave_to_user(config: Config, given: dict[str, Any]) -> None:
    """vlmkit chooses neither a key that was given, nor one whose meaning goes with it."""
    taken = {*given, *_displaced_length(given)}
    if "data.seq_length" in given:
        taken.add("data.max_sample_length")
    if any(key.startswith("freeze.") for key in given):
        taken.add("freeze.projector")
    config.choose = [key for key in config.choose if key not in taken]
    config.chosen = [key for key in config.chosen if key not in taken]


def recipe_layers(name: str) -> list[Layer]:
    recipe = files.find("recipe", name)
    return [{"name": files.as_literal(recipe.stem)}, *_layers("recipe", recipe, ())]


def with_keys(config: Config, keys: dict[str, Any]) -> Config:
    """Return a copy of the config with dotted keys set."""
    literal = OmegaConf.merge(OmegaConf.structured(Config), files.as_literal(dataclasses.asdict(config)))
    return _with_keys(cast(DictConfig, literal), keys)


def _with_keys(config: DictConfig, keys: dict[str, Any]) -> Config:
    for key, value in (_displaced_length(keys) | keys).items():
        if kind_of(key) is None:  # A key within a free-form mapping, which may still be null.
            section, _, rest = key.partition(".")
            holder, (name, *inside) = (
                (config[section], rest.split(".")) if section in SECTIONS else (config, key.split("."))
            )
            change = functools.reduce(lambda inner, part: {part: inner}, reversed(inside), files.as_literal(value))
            held = holder[name]
            holder[name] = merged(OmegaConf.to_container(held) if held else {}, change)  # type: ignore[arg-type]
        else:
            OmegaConf.update(config, key, files.as_literal(value), merge=False)
    return cast(Config, OmegaConf.to_object(config))


def _displaced_length(keys: dict[str, Any]) -> dict[str, None]:
    """A run's length is steps or epochs, so setting one unsets the other in the layers below."""
    steps, epochs = keys.get("train.steps"), keys.get("train.epochs")
    if steps and epochs:
        raise InputError("train.steps and train.epochs are both set; keep one")
    return {"train.epochs": None} if steps else {"train.steps": None} if epochs else {}


def _preset_layers(group: str, path: Path, parents: tuple[Path, ...]) -> list[Layer]:
    defaults = dataclasses.asdict(getattr(Config(), group))
    if group == "data":
        defaults["blend"] = None  # An empty mapping would be merged into the old one.
    return [
        {group: {key: defaults[key] for key in _RESET_BY_PRESET.get(group, defaults)}},
        *_layers(group, path, parents),
    ]


def _layers(group: str, path: Path, parents: tuple[Path, ...]) -> list[Layer]:
    """Return a file and all that its `defaults:` names, in the order in which they apply."""
    if path.resolve() in parents:
        raise InputError(f"{path} includes itself through defaults:; remove that entry")
    parents = (*parents, path.resolve())
    content = files.read(path)
    entries = content.pop("defaults", None) or []
    own = content if group == "recipe" else {group: content}
    layers: list[Layer] = []
    try:
        _check_layer(own)
        if not isinstance(entries, list):
            raise InputError("defaults: must be a list, such as [qwen3_vl_8b, _self_]")
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                layers.append(own)
                continue
            picked, name = _default_entry(entry, group)
            expand = _layers if picked == group else _preset_layers
            layers += expand(picked, files.find(picked, name, beside=path), parents)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return layers


def _check_layer(layer: Layer) -> None:
    keys = dict(flatten(layer))
    for key, value in keys.items():
        if key in ("recipe", *files.PRESET_GROUPS) and isinstance(value, str):
            raise InputError(f"`{key}: {value}` picks a file, so it belongs under defaults:, as `- {key}: {value}`")
        if "." in key and key in layer:
            raise InputError(f"write {key} nested, with its group on a line of its own")
        kind_of(key)
        if "${" not in str(value):  # An interpolation is checked once it has a value.
            check_value(key, value)
    for key in _displaced_length(keys):
        layer["train"][key.removeprefix("train.")] = None


def _default_entry(entry: Any, own_group: str) -> tuple[str, str]:
    """Read `name`, `group/name`, `group: name` or `override /group: name`."""
    groups = ("recipe", *files.PRESET_GROUPS)
    if isinstance(entry, str):
        group, _, name = entry.lstrip("/").partition("/")
        return (group, name) if name and group in groups else (own_group, entry)
    if isinstance(entry, dict) and len(entry) == 1:
        ((key, name),) = entry.items()
        group = str(key).removeprefix("override ").strip().lstrip("/")
        if group in groups and isinstance(name, str):
            return group, name
    raise InputError(f"cannot read {entry} in defaults:; write NAME, or GROUP: NAME with {alternatives(groups)}")
