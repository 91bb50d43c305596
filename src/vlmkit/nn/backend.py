"""The seam between the two backends: which modules Megatron's layers are built from."""

from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from vlmkit.nn.attention import KernelBuilder, torch_kernel
from vlmkit.nn.experts import GroupedExperts
from vlmkit.nn.norms import torch_norm


@dataclass(frozen=True)
class Backend:
    norm: Any
    column_linear: Any
    row_linear: Any
    norm_and_column_linear: Any | None  # The two fused, where the backend has that.
    attention_kernel: KernelBuilder
    experts: Any


def load_backend(name: str) -> Backend:
    if name == "te":
        from vlmkit.nn.transformer_engine import te_modules

        return Backend(**te_modules())
    return Backend(torch_norm, ColumnParallelLinear, RowParallelLinear, None, torch_kernel, GroupedExperts)
