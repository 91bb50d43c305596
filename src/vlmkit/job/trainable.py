"""What trains: the weights that `freeze` leaves, or under LoRA the adapters on them.

Patterns are globs over the Hugging Face names.
"""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from vlmkit.base.errors import InputError, suggestion
from vlmkit.config.schema import ALL_LINEAR, Config, FreezeConfig, PeftConfig
from vlmkit.models.architecture import Architecture
from vlmkit.weights.table import Adapter, Weight, pieces, possible_adapters


def what_trains(config: Config, architecture: Architecture) -> tuple[frozenset[str], tuple[Adapter, ...]]:
    """Return the keys of the frozen weights, and the adapters."""
    peft, table = config.peft, architecture.weights
    fixed = {key for key, weight in table.items() if weight.buffer or weight.unused}
    frozen = frozen_keys(config.freeze, table) | fixed
    if peft.method == "none":
        for key, value in vars(peft).items():
            if value != getattr(PeftConfig(), key):
                raise InputError(f"peft.{key} has no effect without LoRA; add peft=lora")
        return frozen, ()
    if peft.dropout >= 1:
        raise InputError(f"peft.dropout={peft.dropout} must be a share below 1, such as 0.05")
    whole = matched_keys("peft.modules_to_save", [_anywhere(name, table) for name in peft.modules_to_save], table)
    left = [weight for key, weight in table.items() if key not in frozen and key not in whole]
    modules: set[str] = set()
    for target in peft.targets:
        found = _targeted(target, left)
        if not found:
            raise InputError(f"peft.targets: {_why_none(target, table)}")
        modules |= found
    if not modules:
        raise InputError("peft.targets is empty; name linear layers, as in peft.targets=[q_proj,v_proj]")
    adapters = (each for weight in left for each in possible_adapters(weight, peft.rank) if each.module in modules)
    return frozenset(table.keys() - whole | fixed), tuple(adapters)


def targets_within(peft: PeftConfig, table: Mapping[str, Weight]) -> PeftConfig:
    """Return the settings for a shrunk model, less the names of layers that it does not have."""
    targets = [target for target in peft.targets if _targeted(target, list(table.values()))]
    whole = [name for name in peft.modules_to_save if matching(_anywhere(name, table), published_names(table))]
    return replace(peft, targets=targets or [ALL_LINEAR], modules_to_save=whole)


def _anywhere(name: str, table: Mapping[str, Weight]) -> str:
    """peft takes a name as the end of a module's path."""
    return name if matching(name, published_names(table)) else f"*.{name}"


def _targeted(target: str, weights: list[Weight]) -> set[str]:
    def names(module: str, weight: Weight) -> tuple[str, ...]:
        return (module, *weight.published) if weight.split == "expert" else (module,)

    return {
        module
        for weight in weights
        for module in pieces(weight)
        if target == ALL_LINEAR or any(fnmatchcase(f".{name}", f"*.{target}") for name in names(module, weight))
    }


def _why_none(target: str, table: Mapping[str, Weight]) -> str:
    if _targeted(target, list(table.values())):
        return f"all that {target} names is frozen or in peft.modules_to_save; change `freeze`, or drop the target"
    if matching(f"*{target}", published_names(table)):
        return f"{target} is no linear layer that takes an adapter; train it whole with peft.modules_to_save=[{target}]"
    known = {module.rsplit(".", 1)[-1] for weight in table.values() for module in pieces(weight)}
    return f"{target} names no linear layer; {suggestion(target, [*known, ALL_LINEAR])}"


def frozen_keys(freeze: FreezeConfig, table: Mapping[str, Weight]) -> frozenset[str]:
    by_part = {key for key, weight in table.items() if getattr(freeze, weight.part)}
    by_pattern = matched_keys("freeze.patterns", freeze.patterns, table)
    return frozenset((by_part | by_pattern) - matched_keys("freeze.except_patterns", freeze.except_patterns, table))


def within(freeze: FreezeConfig, table: Mapping[str, Weight]) -> FreezeConfig:
    """Return the policy for a shrunk model, less the patterns for layers that it does not have."""

    def kept(patterns: list[str]) -> list[str]:
        return [pattern for pattern in patterns if matching(pattern, published_names(table))]

    return replace(freeze, patterns=kept(freeze.patterns), except_patterns=kept(freeze.except_patterns))


def published_names(table: Mapping[str, Weight]) -> list[str]:
    return [name for weight in table.values() for name in (*weight.published, *weight.aliases)]


def matching(pattern: str, names: list[str]) -> set[str]:
    return {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}


def matched_keys(key: str, patterns: list[str], table: Mapping[str, Weight]) -> set[str]:
    names = published_names(table)
    matched: set[str] = set()
    for pattern in patterns:
        found = matching(pattern, names)
        if not found:
            inside = any(fnmatchcase(name, f"*{pattern}*") for name in names)
            example = difflib.get_close_matches(pattern, names, n=1, cutoff=0)[0]
            hint = f"did you mean *{pattern}*?" if inside else f"write a glob over names such as {example}"
            raise InputError(f"{key}: {pattern} matches no weight; {hint}")
        matched |= found
    for weight in table.values():
        if 0 < len(matched.intersection(weight.published)) < len(weight.published):
            raise InputError(f"{key} matches part of {weight.name}, which train as one tensor; match all or none")
    return {weight.key for weight in table.values() if matched.intersection((*weight.published, *weight.aliases))}
