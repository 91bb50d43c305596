"""A LoRA run's adapters in the form that `peft` loads."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from vlmkit.base.files import update_json
from vlmkit.export.checks import Outline
from vlmkit.export.weights import Snapshot, published, save_tensors
from vlmkit.job.job import Job
from vlmkit.weights.stored import spread_outputs
from vlmkit.weights.table import Adapter, StackedExperts, Weight

ADAPTER_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


@dataclass
class PeftPlan:
    """Where each trained tensor goes, by transformers' names."""

    modules: dict[str, Adapter] = field(default_factory=dict)
    parameters: dict[str, list[Adapter]] = field(default_factory=dict)  # Routed experts, in the model's own order.
    whole: dict[str, list[Weight]] = field(default_factory=dict)  # peft's modules_to_save.
    left_over: list[Weight] = field(default_factory=list)  # Trained whole, where peft has no module to copy.


def plan_adapter(job: Job, outline: Outline) -> PeftPlan:
    plan, name = PeftPlan(), job.architecture.transformers_name
    on_experts: dict[str, list[Adapter]] = defaultdict(list)
    for adapter in job.adapters:
        if isinstance(adapter.base.packing, StackedExperts):
            on_experts[outline.name(adapter.base)].append(adapter)
        else:
            plan.modules[name(adapter.module)] = adapter
    plan.parameters = {each: on_experts[each] for each, _ in outline.model.named_parameters() if each in on_experts}

    def owners(weight: Weight) -> list[str]:
        return [name(each).rpartition(".")[0] for each in (*weight.published, *weight.aliases)]

    table = job.architecture.weights.values()
    adapted = {*plan.modules, *(parameter.rpartition(".")[0] for parameter in plan.parameters)}
    for weight in (weight for weight in table if weight.key not in job.frozen):
        if any(owner in adapted or any(outline.model.get_submodule(owner).children()) for owner in owners(weight)):
            plan.left_over.append(weight)
        else:
            plan.whole |= {owner: [] for owner in owners(weight)}
    for weight in table:  # peft replaces a module's frozen tensors along with those that trained.
        for owner in plan.whole.keys() & owners(weight):
            plan.whole[owner].append(weight)
    return plan


def adapter_tensors(snapshot: Snapshot, plan: PeftPlan, outline: Outline) -> Iterator[tuple[str, torch.Tensor]]:
    for module, adapter in plan.modules.items():
        for letter, weight in (("A", adapter.a), ("B", adapter.b)):
            (matrix,) = published(weight, snapshot.unmerged.read(weight.key), False).values()
            yield f"{_PREFIX}{module}.lora_{letter}.weight", matrix
    names = list(plan.parameters)
    for place, (parameter, adapters) in enumerate(plan.parameters.items()):
        # peft wraps a module once for each of its parameters, so the first one's wrapper lies deepest.
        module = parameter.rpartition(".")[0]
        depth = sum(later.rpartition(".")[0] == module for later in names[place + 1 :])
        declares_order = getattr(outline.model.get_submodule(module), "is_transposed", False)
        a, b = _expert_matrices(snapshot, adapters, swapped=not (outline.holds_experts_as_we_do or declares_order))
        yield f"{_PREFIX}{module}{'.base_layer' * depth}.lora_A.weight", a
        yield f"{_PREFIX}{module}{'.base_layer' * depth}.lora_B.weight", b
    for module, weights in plan.whole.items():
        for weight in weights:
            tensors = published(weight, snapshot.unmerged.read(weight.key), outline.holds_experts_as_we_do)
            for name, tensor in (tensors | dict.fromkeys(weight.aliases, tensors[weight.published[0]])).items():
                held_as = snapshot.job.architecture.transformers_name(name)
                if held_as.rpartition(".")[0] == module:
                    yield _PREFIX + held_as, tensor


def _expert_matrices(snapshot: Snapshot, adapters: list[Adapter], swapped: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Gate and up become one adapter of both their ranks. peft takes a stack to be [experts, outputs, inputs]."""
    a = torch.cat([snapshot.unmerged.read(each.a.key) for each in adapters], dim=1)
    b = torch.cat([spread_outputs(each, snapshot.unmerged.read(each.b.key)) for each in adapters], dim=2)
    if swapped:
        a, b = b.mT, a.mT
    # It counts A's rows expert by expert, and B's columns rank by rank.
    return a.flatten(0, 1).contiguous(), b.permute(1, 2, 0).flatten(1).contiguous()


def write_adapter(
    folder: Path, snapshot: Snapshot, plan: PeftPlan, outline: Outline, base: str, revision: str | None
) -> None:
    save_tensors(folder / ADAPTER_FILE, dict(adapter_tensors(snapshot, plan, outline)))
    peft = snapshot.job.config.peft
    joined = {name: len(adapters) for name, adapters in plan.parameters.items() if len(adapters) > 1}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "bias": "none",
        "r": peft.rank,
        "lora_alpha": peft.alpha,
        "lora_dropout": 0.0 if plan.parameters else peft.dropout,  # peft has none for experts.
        "rank_pattern": {name: count * peft.rank for name, count in joined.items()},
        "alpha_pattern": {name: count * peft.alpha for name, count in joined.items()},
        "target_modules": list(plan.modules),
        "modules_to_save": list(plan.whole) or None,
    }
    if plan.parameters:
        config["target_parameters"] = list(plan.parameters)
    if any(weight.aliases for weights in plan.whole.values() for weight in weights):
        config["ensure_weight_tying"] = True
    update_json(folder / "adapter_config.json", config)
