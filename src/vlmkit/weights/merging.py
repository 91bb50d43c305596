"""An adapter's update, in the layout of the matrix that it is added to."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F

from vlmkit.weights.adapters import Adapter, pieces
from vlmkit.weights.table import Qkv


def spread_outputs(adapter: Adapter, b: torch.Tensor, slices: int = 1) -> torch.Tensor:
    """Put the rows of `b` where its piece's are in the base, with zeros between. `b` is one of `slices` slices."""
    packing, sizes = adapter.base.packing, list(pieces(adapter.base).values())
    groups = packing.groups if isinstance(packing, Qkv) else slices
    before, after = (sum(part) // groups for part in (sizes[: adapter.piece], sizes[adapter.piece + 1 :]))
    return F.pad(b.unflatten(-2, (groups // slices, -1)), (0, 0, before, after)).flatten(-3, -2)


def merged(
    base: torch.Tensor, updates: Iterable[tuple[Adapter, torch.Tensor, torch.Tensor]], scale: float
) -> torch.Tensor:
    """Return a whole tensor in fp32, with each adapter's `a` and `b` added. `scale` is alpha / rank."""
    result = base.to(torch.float32, copy=True)
    for adapter, a, b in updates:
        add = result.addmm_ if result.ndim == 2 else result.baddbmm_
        add(spread_outputs(adapter, b.float()), a.float(), alpha=scale)
    return result
