"""How the next token is drawn."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from vlmkit.inference.options import Options

TokenChooser = Callable[[torch.Tensor], torch.Tensor]  # From one token's logits.


def sampler(options: Options, number: int) -> TokenChooser | None:
    """Return None for greedy decoding. Each prompt has its own random numbers, so its batch does not matter."""
    if options.is_greedy:
        return None
    random = np.random.default_rng(None if options.seed is None else [options.seed, number])
    return functools.partial(_draw, options=options, random=random)


def probabilities(logits: torch.Tensor, options: Options) -> torch.Tensor:
    """Temperature, then top-k, then top-p, in the order of transformers."""
    logits = (logits.double() - logits.max()) / (options.temperature or 1.0)
    if options.top_k and options.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(options.top_k).values[-1], -math.inf)
    if options.top_p and options.top_p < 1:
        falling, order = logits.softmax(0).sort(descending=True)
        logits[order[falling.cumsum(0) - falling >= options.top_p]] = -math.inf
    return logits.softmax(0)


def _draw(logits: torch.Tensor, options: Options, random: np.random.Generator) -> torch.Tensor:
    return token_at(probabilities(logits, options), random.random())


def token_at(shares: torch.Tensor, chance: float) -> torch.Tensor:
    """`chance` is from 0 to below 1. No token with a share of zero is drawn."""
    sums = shares.cumsum(0)
    return torch.searchsorted(sums, sums[-1] * (1 - chance)).clamp(max=len(sums) - 1)
