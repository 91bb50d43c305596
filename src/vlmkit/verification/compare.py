"""When two measurements count as equal."""

import math
from dataclasses import dataclass

import torch

from vlmkit.verification.measure import Measurement

LOSS_TOLERANCE = 1e-5  # Relative.
GRADIENT_TOLERANCE = 1e-4  # Of a tensor's largest entry.
GRADIENT_FLOOR = 1e-6  # Of the global norm.
NOISE_MARGIN = 4  # Times the error that low precision causes on one rank.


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


def _relative(values: list[float], references: list[float]) -> float:
    """An objective's loss may be zero, and the difference then stands as it is."""
    return _worst([abs(value - wanted) / (abs(wanted) or 1) for value, wanted in zip(values, references, strict=False)])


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
    loss_noise = max(_relative(noisy.losses, reference.losses), overall / 10)
    return _verdict(title, measured, reference, shares, NOISE_MARGIN * loss_noise, NOISE_MARGIN * overall)


def _verdict(
    title: str,
    measured: Measurement,
    reference: Measurement,
    shares: dict[str, float],
    loss_limit: float,
    norm_limit: float,
) -> Comparison:
    loss_difference = _relative(measured.losses, reference.losses)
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
