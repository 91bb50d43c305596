"""Build a model whose frozen linears never exist in 16 bits."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from vlmkit.nn.linear import ColumnLinear, RowLinear
from vlmkit.nn.moe import GroupedExperts
from vlmkit.parallel.groups import tag
from vlmkit.weights.four_bit import FourBitWeight
from vlmkit.weights.placement import Placed
from vlmkit.weights.table import Weight


@contextlib.contextmanager
def matrices_on_meta() -> Iterator[None]:
    """Within this, large linears get no memory, as it is not yet known which weight each is."""

    def on_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        is_matrix = isinstance(module, ColumnLinear | RowLinear | GroupedExperts) and parameter.ndim > 1
        return torch.nn.Parameter(torch.empty_like(parameter, device="meta")) if is_matrix else None

    with register_module_parameter_registration_hook(on_meta):
        yield


def hold_in_four_bits(parameters: Sequence[Placed], weights: Mapping[str, Weight], device: torch.device) -> None:
    """Those of `weights` then wait to be loaded, and all others have their memory."""
    for placed in parameters:
        local, home = placed.local, torch.device("meta") if placed.key in weights else device
        if local.device != home:
            other = torch.nn.Parameter(torch.empty_like(local, device=home), local.requires_grad)
            vars(other).update(vars(local))
            torch.utils.swap_tensors(local, other)
        if placed.key in weights:
            tag(local, four_bit=FourBitWeight(weights[placed.key], placed, device))
