"""From a command line's words to a config. Later ones win: the schema, the defaults list's files, the typed keys."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

from hydra.core.utils import setup_globals
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from vlmkit.base.errors import InputError
from vlmkit.config import keys
from vlmkit.config.files import as_literal
from vlmkit.config.other_trainers import refuse_other_trainers
from vlmkit.config.overrides import Overrides, drops_preset, parse_overrides
from vlmkit.config.schema import CONFIG_FORMAT, Config
from vlmkit.config.search import PRESET_GROUPS, RESET, SearchPath

# What a recipe would have set.
_CHOSEN_WITHOUT_RECIPE = (
    *("name", "sized_for.nodes", "sized_for.devices", "parallel.auto", "freeze.vision", "freeze.projector", "optim.lr"),
    *("data.max_sample_length", "data.seq_length", "train.epochs", "train.global_batch", "peft.modules_to_save"),
    *("train.val_at_start", "data.val_fraction", "data.val_by"),
    *("plan.row_tokens", "plan.sample_tokens", "plan.image_share"),
)

setup_globals()  # Hydra's resolvers, such as `now`.


@dataclass(frozen=True)
class Command:
    """What a user asked for, before anything is settled."""

    words: Sequence[str]
    config: Config
    typed: Mapping[str, Any]  # The keys on the command line, which no rule of vlmkit's replaces.
    recipe: Path | None
    is_shrunk: bool  # Whether the recipe is the resolved config of a run at `scale=tiny`.
    point: str  # In a sweep, the run's folder within `run.dir`.

    def typing(self, stated: Mapping[str, Any]) -> Self:
        """Return the command as if these keys were typed too."""
        config = keys.with_keys(self.config, {**stated, **_implied(dataclasses.asdict(self.config), stated)})
        return replace(self, config=config, typed={**self.typed, **stated})


def compose(words: Sequence[str]) -> Command:
    overrides = parse_overrides(words)
    search = SearchPath(overrides.recipe, overrides.folders)
    of_files = _of_files(search, overrides)
    tree = _resolved(_with_typed(of_files, overrides), overrides.recipe or "the command")
    is_shrunk = bool(tree["resolved_format"]) and of_files["scale"] == "tiny"
    typed = {key: keys.value_at(tree, key) for key in overrides.keys}
    return Command(tuple(words), keys.as_config(tree), typed, search.recipe, is_shrunk, overrides.point)


def read_config(path: Path) -> Config:
    """Return the resolved config that vlmkit wrote to this file."""
    return compose([f"recipe={path.absolute()}"]).config


def unresolved(words: Sequence[str]) -> keys.Tree:
    """Return the composed keys with their interpolations as they were written."""
    overrides = parse_overrides(words)
    return _with_typed(_of_files(SearchPath(overrides.recipe, overrides.folders), overrides), overrides)


def _of_files(search: SearchPath, overrides: Overrides) -> keys.Tree:
    start = Config(name=as_literal(search.recipe.stem)) if search.recipe else Config(choose=[*_CHOSEN_WITHOUT_RECIPE])
    if not search.recipe:
        start.train.cache_features = "auto"
    tree = dataclasses.asdict(start)
    dropped = {group: name for group, name in overrides.removed.items() if drops_preset(group)}
    for file, content in search.contents(overrides.presets, dropped, overrides.groups):
        if file == RESET and "objective" in content:
            tree["objective"] = {}
        try:
            _check_file(content)
            tree = keys.tree_with(keys.merged(tree, content), _implied(tree, dict(keys.flatten(content))))
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    return tree


def _check_file(content: keys.Tree) -> None:
    refuse_other_trainers(content)
    for key, value in keys.flatten(content):
        if key in ("recipe", *PRESET_GROUPS) and isinstance(value, str):
            raise InputError(f"`{key}: {value}` picks a file, so it belongs under defaults:, as `- {key}: {value}`")
        if "." in key and key in content:
            raise InputError(f"write {key} nested, with its group on a line of its own")
        keys.kind_of(key)
        if "${" not in str(value) and value != MISSING:  # The rest is checked once it has a value.
            keys.check_value(key, value)


def _implied(below: keys.Tree, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return what else changes when these keys are stated.

    vlmkit then chooses neither them nor those whose meaning goes with them, unless one says `auto`.
    """
    taken = {*stated, *keys.displaced_length(stated)}
    if "data.seq_length" in stated:
        taken.add("data.max_sample_length")
    if any(key.startswith("freeze.") for key in stated):
        taken.add("freeze.projector")
    if "peft.method" in stated and not stated.get("peft.modules_to_save"):  # A preset resets its whole section.
        taken.discard("peft.modules_to_save")
    gives_val = (stated.get("data.val") or stated.get("data.val_split")) and "data.val_fraction" not in stated
    if gives_val:
        taken.add("data.val_fraction")
    implied: dict[str, Any] = {
        name: stated.get(name, [key for key in below[name] if key not in taken]) for name in ("choose", "chosen")
    }
    if gives_val and "data.val_fraction" in below["chosen"]:
        implied["data.val_fraction"] = 0.0
    if keys.AUTO_BATCH in stated.items():
        batch = keys.AUTO_BATCH[0]
        implied |= {"choose": [*implied["choose"], batch], batch: keys.value_at(below, batch)}
    return implied | keys.displaced_length(stated)


def _with_typed(tree: keys.Tree, overrides: Overrides) -> keys.Tree:
    for key, expected in overrides.removed.items():
        if not drops_preset(key):
            tree = _without(tree, key, expected)
    tree = keys.tree_with(tree, overrides.keys | _implied(tree, overrides.keys))
    for name in overrides.variables:
        if not any(f"${{{name}{end}" in str([tree, overrides.variables]) for end in "}.["):
            keys.kind_of(name)  # Nothing reads it, so it is refused as any unknown key is.
    return tree | overrides.variables


def _without(tree: keys.Tree, key: str, expected: Any) -> keys.Tree:
    """A key of the schema goes back to its default, and one within a free-form mapping goes."""
    tree, defaults, (parent, _, name) = copy.deepcopy(tree), dataclasses.asdict(Config()), key.rpartition(".")
    holder = keys.value_at(tree, parent) if parent else tree
    if not isinstance(holder, dict) or name not in holder:
        raise InputError(f"~{key}: the config has no such key to take out; `--cfg job` prints those that it has")
    if expected not in (None, holder[name]):
        raise InputError(f"~{key}={expected}: its value is {holder[name]}; write ~{key} to take it out all the same")
    del holder[name]
    if key in keys.FIELDS:
        holder[name] = keys.value_at(defaults, key)
    if key in ("train.steps", "train.epochs") and bool(holder["steps"]) == bool(holder["epochs"]):
        holder["epochs"] = None if holder["steps"] else defaults["train"]["epochs"]
    return tree


def _resolved(tree: keys.Tree, origin: str) -> keys.Tree:
    """OmegaConf fills in the interpolations, and gives each value its key's type."""
    if missing := [key for key, value in keys.flatten(tree) if value == MISSING]:
        raise InputError(f"{origin} leaves {missing[0]} as {MISSING}; add {missing[0]}=VALUE")
    node = OmegaConf.structured(Config)
    OmegaConf.set_struct(node, False)
    for part in (node, *(node[name] for name in keys.SECTIONS)):
        OmegaConf.set_readonly(part, False)
    try:
        node.merge_with(tree)
        open_keys = {key: keys.value_at(tree, key) for key in node.choose if key in keys.FIELDS}
        for key in open_keys:  # An interpolation would read a value that the run is not going to have.
            OmegaConf.update(node, key, MISSING)
        result = cast(keys.Tree, OmegaConf.to_container(node, resolve=True))
    except InterpolationToMissingValueError as error:
        raise InputError(
            f"{origin}: {error.full_key} refers to a key that vlmkit chooses later; give that key a value too"
        ) from None
    except OmegaConfBaseException as error:
        advice = "mend that value (`--cfg job` lists the keys that an interpolation can name)"
        raise InputError(f"{origin}: {error.full_key}: {str(error).splitlines()[0]}; {advice}") from None
    for key, value in open_keys.items():
        result = keys.merged(result, keys.nested(key, value))
    if (result["resolved_format"] or 0) > CONFIG_FORMAT:
        raise InputError(f"{origin} was written by a newer vlmkit; upgrade to read it")
    for key in keys.FIELDS:
        keys.check_value(key, keys.value_at(result, key))
    return result
