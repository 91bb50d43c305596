"""Parameters that several ranks hold: which copy counts, and whose gradients must add up."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from vlmkit.parallel.groups import Grid


def tag(parameter: torch.Tensor, **attributes: Any) -> None:
    """Megatron learns how a parameter is placed from attributes on the tensor."""
    vars(parameter).update(attributes)


def _is_split(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "tensor_model_parallel", False)


def is_first_copy(parameter: torch.Tensor, grid: Grid) -> bool:
    """Whether this is the copy that counts, of those that one data-parallel rank's model holds."""
    return not getattr(parameter, "shared", False) and (_is_split(parameter) or grid.decoder.tp.rank() == 0)


def data_parallel_group(parameter: torch.Tensor, grid: Grid) -> dist.ProcessGroup:
    return grid.decoder.dp_cp if getattr(parameter, "allreduce", True) else grid.decoder.expt_dp


def sum_whole_parameters(module: torch.nn.Module) -> None:
    """Have Megatron add up, over the tensor-parallel ranks, the gradients of the parameters that are not split."""
    for parameter in module.parameters():
        if not _is_split(parameter) and getattr(parameter, "allreduce", True):
            tag(parameter, sum_gradients_across_tp_domain=True)


def place_in_tower(module: torch.nn.Module, grid: Grid) -> None:
    sum_whole_parameters(module)
    for parameter in filter(_is_split, module.parameters()):
        # `shared` keeps all copies but the first out of the gradient norm.
        tag(parameter, tower_slice=True, shared=grid.tower_copies.rank() > 0)


def sum_tower_slices(parameters: Iterable[Any], grid: Grid) -> None:
    """Add up the gradients of the tower's copies, of which there are several where encoder_tp < tp."""
    if grid.tower_copies.size() == 1:
        return
    gradients = [each.main_grad for each in parameters if each.requires_grad and hasattr(each, "tower_slice")]
    if gradients:
        total = _flatten_dense_tensors(gradients)
        dist.all_reduce(total, group=grid.tower_copies)
        torch._foreach_copy_(gradients, _unflatten_dense_tensors(total, gradients))
