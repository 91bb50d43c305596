"""The learning rate as a function of the step alone, so that a resume has no state to restore."""

import math

from vlmkit.config.sections.training import OptimConfig

_DEFAULT_FLOOR = 0.1


def rate_factor(optim: OptimConfig, step: int, steps: int) -> float:
    """Return the share of the peak rate for a step, counted from 1. All parts follow the one curve."""
    warmup = max(1, round(optim.warmup * steps if optim.warmup < 1 else optim.warmup))
    if step <= warmup:
        return step / warmup
    floor = optim.min_lr / optim.lr if optim.min_lr is not None and optim.lr else _DEFAULT_FLOOR
    progress = (step - warmup) / (steps - warmup)
    remaining = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    return floor + (1 - floor) * remaining[optim.schedule]
