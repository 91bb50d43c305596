"""The public `Loss`. A script imports it before the backend is chosen, so it must not import Megatron."""

from typing import NamedTuple

import torch


class Loss(NamedTuple):
    total: torch.Tensor  # A sum over this context rank's supervised tokens, which the engine divides.
