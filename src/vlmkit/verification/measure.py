"""Take a few real steps, and collect the losses and the first step's whole gradients on the first rank."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.job.job import Job
from vlmkit.nn.lora import adapter_parameters
from vlmkit.nn.moe import RowBalancedRouter
from vlmkit.parallel.groups import Grid
from vlmkit.weights.fresh import fill_fresh
from vlmkit.weights.mapping import to_published
from vlmkit.weights.placement import Placed
from vlmkit.weights.table import Weight

_ADAPTER_SPREAD = 0.02


@dataclass(frozen=True)
class Measurement:
    losses: list[float]
    grad_norms: list[float]
    # By Hugging Face name, as [2, ...]: the least and the greatest value that any rank holds for each entry.
    gradients: dict[str, torch.Tensor]


def training_data(job: Job) -> ChatData:
    return ChatData(job, ("train",), print)


def measure(job: Job, grid: Grid, steps: int, pin_routing: bool = False) -> Measurement:
    engine = Engine(
        job, grid, starting_weights(job), StepFunctions(model_transform=_pin_routing if pin_routing else None)
    )
    fill_fresh(adapter_parameters(engine.chunks), moved_adapters(job), job.config.train.seed)
    optimizer = engine.prepare_training()
    optimizer.scale_rates(1.0)
    losses, norms, gradients = [], [], {}
    for step, batch in enumerate(itertools.islice(training_data(job).train_dataloader(), steps)):
        optimizer.zero_grad()
        losses.append(engine.accumulate_gradients(batch.micro_batches).loss)
        if step == 0:
            gradients = gather_published(optimizer.gradients(), job.weights)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return Measurement(losses, norms, gradients)


def moved_adapters(job: Job) -> dict[str, Weight]:
    """Training starts each `b` at zero, where no `a` has a gradient and so no fault in one would show."""
    return job.weights | {adapter.b.key: replace(adapter.b, std=_ADAPTER_SPREAD) for adapter in job.adapters}


def _pin_routing(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, RowBalancedRouter):
            module.pinned = True


def gather_published(tensors: list[Placed], table: Mapping[str, Weight]) -> dict[str, torch.Tensor]:
    """Copies that disagree widen the range, and an entry that no rank holds is infinite. Other ranks get nothing."""
    own = [
        (each.key, block.slices, block.view(each.local).float().cpu().clone())
        for each in tensors
        for block in each.blocks
    ]
    by_rank: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(own, by_rank)
    ranges: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for key, slices, values in itertools.chain.from_iterable(by_rank or []):
        if key not in ranges:
            ranges[key] = torch.full(table[key].shape, torch.inf), torch.full(table[key].shape, -torch.inf)
        least, greatest = ranges[key]
        least[slices], greatest[slices] = least[slices].minimum(values), greatest[slices].maximum(values)
    published: dict[str, torch.Tensor] = {}
    for key, weight in table.items():
        if key in ranges:
            ends = zip(*(to_published(weight, end) for end in ranges[key]), strict=True)
            published |= dict(zip(weight.published, map(torch.stack, ends), strict=True))
    return published
