"""What trains: the weights that `freeze` leaves, or under LoRA the adapters on them."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from vlmkit.base.errors import InputError, suggestion
from vlmkit.config.schema import Config
from vlmkit.config.sections.peft import ALL_LINEAR, PeftConfig
from vlmkit.job.freeze import frozen_keys, matched_keys, matching, published_names
from vlmkit.models.architecture import Architecture
from vlmkit.weights.adapters import Adapter, pieces, possible_adapters
from vlmkit.weights.table import Weight


def what_trains(config: Config, architecture: Architecture) -> tuple[frozenset[str], tuple[Adapter, ...]]:
    """Return the keys of the frozen weights, and the adapters."""
    peft, table = config.peft, architecture.weights
    frozen = frozen_keys(config.freeze, table)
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
    return frozenset(table.keys() - whole), tuple(adapters)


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
