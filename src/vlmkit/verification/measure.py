"""Take a few real steps, collect their losses and whole gradients on the first rank, and say when two are equal."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import method_of
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.inputs import parameter_dtype
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.job.job import Job
from vlmkit.nn.fusion import compiler_fault
from vlmkit.nn.lora import adapter_parameters
from vlmkit.nn.moe import RowBalancedRouter
from vlmkit.objectives.post_training import micro_batches, open_engine
from vlmkit.parallel.groups import Grid
from vlmkit.weights.fresh import fill_fresh
from vlmkit.weights.huggingface import to_published
from vlmkit.weights.placement import Placed
from vlmkit.weights.table import Weight

_ADAPTER_SPREAD = 0.02
LOSS_TOLERANCE = 1e-5  # Relative.
GRADIENT_TOLERANCE = 1e-4  # Of a tensor's largest entry.
GRADIENT_FLOOR = 1e-6  # Of the global norm.
NOISE_MARGIN = 4  # Times the error that low precision causes on one rank.


@dataclass(frozen=True)
class Measurement:
    losses: list[float]
    grad_norms: list[float]
    # By Hugging Face name, as [2, ...]: the least and the greatest value that any rank holds for each entry.
    gradients: dict[str, torch.Tensor]
    loss_unit: float = 0.0  # Where a loss is a sum of terms of this size that cancel, as GRPO's advantages do.


def training_data(job: Job) -> ChatData:
    return ChatData(job, ("train",), print)


def measure(job: Job, grid: Grid, steps: int, pin_routing: bool = False) -> Measurement:
    """With `pin_routing`, choices that rounding could turn are made without the model: experts, and drawn tokens."""
    data, functions = training_data(job), StepFunctions(model_transform=_pin_routing if pin_routing else None)
    engine = open_engine(data, grid, starting_weights(job), functions)
    engine.draws_blindly = pin_routing
    engine.fuses = job.config.train.compile is True
    if engine.fuses and (fault := compiler_fault(grid.device, parameter_dtype(job))):
        raise InputError(f"train.compile=true cannot be verified, as {fault}")
    fill_fresh(adapter_parameters(engine.chunks), moved_adapters(job), job.config.train.seed)
    optimizer = engine.prepare_training()
    optimizer.scale_rates(1.0)
    losses, norms, gradients = [], [], {}
    for step, batch in enumerate(itertools.islice(data.train_dataloader(), steps)):
        optimizer.zero_grad()
        losses.append(engine.accumulate_gradients(micro_batches(engine, batch, step + 1)).loss)
        if step == 0:
            gradients = gather_published(optimizer.gradients(), job.weights)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return Measurement(losses, norms, gradients, loss_unit=float(method_of(job.config) == "grpo"))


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


@dataclass(frozen=True)
class Comparison:
    title: str
    loss: float  # The first step's.
    reference_loss: float
    loss_difference: float  # Relative, in the worst step.
    loss_limit: float
    worst_tensor: str
    gradient_difference: float  # The worst tensor's, as a share of what it is allowed.
    first_mismatch: str | None  # In the model's order.

    @property
    def passed(self) -> bool:
        return self.first_mismatch is None


def _relative(values: list[float], references: list[float], unit: float = 0.0) -> float:
    """An objective's loss may be zero, and the difference then stands as it is."""
    return _worst(
        [abs(value - wanted) / (max(abs(wanted), unit) or 1) for value, wanted in zip(values, references, strict=False)]
    )


def _worst(values: list[float]) -> float:
    return max(math.inf if math.isnan(value) else value for value in values)


def _difference(measured: Measurement, reference: Measurement, name: str) -> torch.Tensor:
    """A missing gradient counts as zero."""
    return torch.as_tensor(measured.gradients.get(name, 0.0) - reference.gradients.get(name, 0.0))


def _names(measured: Measurement, reference: Measurement) -> list[str]:
    return list(reference.gradients | measured.gradients)


def compare_exactly(title: str, measured: Measurement, reference: Measurement) -> Comparison:
    """For fp32."""
    shares = {}
    for name in _names(measured, reference):
        largest = reference.gradients[name].abs().max().item() if name in reference.gradients else 0.0
        limit = max(GRADIENT_TOLERANCE * largest, GRADIENT_FLOOR * reference.grad_norms[0])
        shares[name] = _worst([_difference(measured, reference, name).abs().max().item() / limit])
    return _verdict(title, measured, reference, shares, LOSS_TOLERANCE, GRADIENT_TOLERANCE)


def compare_with_noise(title: str, measured: Measurement, reference: Measurement, noisy: Measurement) -> Comparison:
    """`reference` is one rank in fp32, and `noisy` the same in the low precision of `measured`."""

    def error(run: Measurement, name: str) -> float:
        return _difference(run, reference, name).norm().item()

    names = _names(measured, reference)
    # One tensor's error, or one loss's, can be small by chance; the model's overall error bounds them from below.
    sizes = {name: reference.gradients[name].norm().item() if name in reference.gradients else 0.0 for name in names}
    overall = math.hypot(*(error(noisy, name) for name in names)) / math.hypot(*sizes.values())
    # A gate is one number, so its error is a single draw. The tower's gates are pooled, and so are the decoder's.
    gates = {name: name.partition(".")[0] for name, copies in reference.gradients.items() if copies[0].numel() == 1}
    shares = {}
    for name in names:
        pool = [gate for gate, part in gates.items() if part == gates.get(name)] or [name]
        own = max(error(noisy, member) for member in pool)
        noise = max(own, overall * sizes[name], GRADIENT_FLOOR * reference.grad_norms[0])
        shares[name] = _worst([error(measured, name) / (NOISE_MARGIN * noise)])
    loss_noise = max(_relative(noisy.losses, reference.losses, reference.loss_unit), overall / 10)
    return _verdict(title, measured, reference, shares, NOISE_MARGIN * loss_noise, NOISE_MARGIN * overall)


def _verdict(
    title: str,
    measured: Measurement,
    reference: Measurement,
    shares: dict[str, float],
    loss_limit: float,
    norm_limit: float,
) -> Comparison:
    loss_difference = _relative(measured.losses, reference.losses, reference.loss_unit)
    mismatches = [name for name, share in shares.items() if share > 1]
    if _relative(measured.grad_norms[:1], reference.grad_norms) > norm_limit:
        mismatches.append("the gradient norm")
    if loss_difference > loss_limit:
        mismatches.append("the loss")
    worst = max(shares, key=shares.__getitem__)
    first = mismatches[0] if mismatches else None
    return Comparison(
        title, measured.losses[0], reference.losses[0], loss_difference, loss_limit, worst, shares[worst], first
    )
