"""The seam between the two backends: which modules Megatron's layers are built from."""

from dataclasses import dataclass, replace
from typing import Any

from vlmkit.nn.attention import KernelBuilder, torch_kernel
from vlmkit.nn.experts import GroupedExperts
from vlmkit.nn.linear import ColumnLinear, RowLinear
from vlmkit.nn.norms import torch_norm


@dataclass(frozen=True)
class Backend:
    name: str
    norm: Any
    column_linear: Any
    row_linear: Any
    norm_and_column_linear: Any | None  # The two fused, where the backend has that.
    attention_kernel: KernelBuilder
    experts: Any


def load_backend(name: str, for_adapters: bool = False) -> Backend:
    if name == "te":
        from vlmkit.nn.transformer_engine import te_modules

        backend = Backend(name, **te_modules())
        # An adapter needs its linear's own input, which fused layers hide. Checkpoints are the same either way.
        return replace(backend, norm_and_column_linear=None, experts=GroupedExperts) if for_adapters else backend
    return Backend(name, torch_norm, ColumnLinear, RowLinear, None, torch_kernel, GroupedExperts)
