"""The seam between the two backends: which modules Megatron's layers are built from, and with what options."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from vlmkit.nn.attention import KernelBuilder, torch_kernel
from vlmkit.nn.elementwise import torch_norm
from vlmkit.nn.linear import ColumnLinear, RowLinear
from vlmkit.nn.moe import GroupedExperts
from vlmkit.parallel.groups import Grid


@dataclass(frozen=True)
class Backend:
    name: str
    norm: Any
    column_linear: Any
    row_linear: Any
    norm_and_column_linear: Any | None  # The two fused, where the backend has that.
    attention_kernel: KernelBuilder
    experts: Any


@dataclass(frozen=True)
class BuildOptions:
    """How a model is built, as against what it is."""

    grid: Grid
    backend: Backend
    dtype: torch.dtype
    fp8: bool = False
    recompute: str = "none"
    router_loss: float | None = None  # None takes the architecture's.
    capacity_factor: float | None = None
    pad_to_capacity: bool = False
    overlap: bool = False


def load_backend(name: str, for_adapters: bool = False) -> Backend:
    if name == "te":
        from vlmkit.nn.transformer_engine import te_modules

        backend = Backend(name, **te_modules())
        # An adapter needs its linear's own input, which fused layers hide. Checkpoints are the same either way.
        return replace(backend, norm_and_column_linear=None, experts=GroupedExperts) if for_adapters else backend
    return Backend(name, torch_norm, ColumnLinear, RowLinear, None, torch_kernel, GroupedExperts)
