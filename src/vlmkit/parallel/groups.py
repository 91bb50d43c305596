"""This process's groups in a job, and of the parameters that a group shares, which copy counts."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from vlmkit.base.errors import InputError
from vlmkit.config.schema import Layout
from vlmkit.parallel import groups
from vlmkit.parallel.accelerator import Accelerator, accelerator_of

_until_leaving = contextlib.ExitStack()  # Lightning joins and leaves in different calls, so no `with` can hold it.
_stays_connected = ContextVar("stays_connected", default=False)


@dataclass(frozen=True)
class Grid:
    """This rank's place in a layout."""

    layout: Layout
    device: torch.device
    decoder: ProcessGroupCollection
    # Its `tp` has encoder_tp ranks, and its `cp` all other ranks that see the same rows, so the tower uses them all.
    tower: ProcessGroupCollection
    tower_copies: dist.ProcessGroup  # The decoder's tensor-parallel ranks that hold the same slice of the tower.

    @property
    def accelerator(self) -> Accelerator:
        return accelerator_of(self.device)

    @property
    def stage(self) -> int:
        return self.decoder.pp.rank()

    @property
    def chunks(self) -> range:
        """The model chunks that live here."""
        return range(self.stage, len(self.layout.stage_layers), self.layout.stages)


def local_device(accelerator: str) -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if accelerator == "cuda" else torch.device("cpu")


def connect(device: torch.device, world: int, timeout: timedelta | None = None) -> None:
    """Meet the ranks that the launcher started, unless the caller has. A lone rank opens no port."""
    accelerator = accelerator_of(device)
    _until_leaving.enter_context(accelerator.selected(device))
    if not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if world == 1 else {}
        dist.init_process_group(accelerator.collectives, timeout=timeout, **alone)


def join(layout: Layout, device: torch.device, seed: int) -> Grid:
    """Make the layout's groups. Megatron runs on the device from here until `leave`."""
    connect(device, layout.world)
    _until_leaving.enter_context(accelerator_of(device).running_megatron())
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.stages,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        create_gloo_process_groups=False,
    )
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)

    decoder = ProcessGroupCollection.use_mpu_process_groups()
    tower = copy.copy(decoder)
    tower.tp = _strided_group(layout.world, span=layout.encoder_tp, stride=1)
    tower.cp = _strided_group(layout.world, span=layout.sequence_shards, stride=layout.encoder_tp)
    copies = _strided_group(layout.world, span=layout.tp, stride=layout.encoder_tp)
    return Grid(layout, device, decoder, tower, copies)


def pool_grid(grid: Grid, size: int, timeout: timedelta) -> Grid:
    """The grid as a tower sees it when `size` data-parallel ranks pool their patches. All ranks call this."""
    layout = replace(grid.layout, dp=grid.layout.dp // size, cp=grid.layout.cp * size)
    decoder, tower = copy.copy(grid.decoder), copy.copy(grid.tower)
    decoder.tp_cp = _strided_group(layout.world, span=layout.sequence_shards, stride=1)
    tower.cp = _strided_group(layout.world, span=layout.sequence_shards, stride=layout.encoder_tp)
    for group in (decoder.tp_cp, tower.cp):
        parallel_state.update_pg_timeout(timeout, group)
    return replace(grid, layout=layout, decoder=decoder, tower=tower)


def _strided_group(world: int, span: int, stride: int) -> dist.ProcessGroup:
    """Group every `stride`-th of each `span` consecutive ranks. Megatron numbers ranks by tp first, then cp."""
    members = [
        list(range(base + first, base + span, stride)) for base in range(0, world, span) for first in range(stride)
    ]
    group: Any = dist.new_subgroups_by_enumeration(members)[0]
    return group


def leave() -> None:
    with _until_leaving:
        parallel_state.destroy_model_parallel()
        if dist.is_initialized() and not _stays_connected.get():
            dist.destroy_process_group()


@contextlib.contextmanager
def staying_connected(device: torch.device) -> Iterator[None]:
    """Leave the layout, to join others within this. Ranks that met again could read their earlier addresses."""
    token = _stays_connected.set(True)
    try:
        leave()
        with accelerator_of(device).selected(device):
            yield
    finally:
        _stays_connected.reset(token)


@contextlib.contextmanager
def alone(layout: Layout, device: torch.device) -> Iterator[groups.Grid]:
    """Megatron's layers need groups even in a lone process. These last for a call, so it can train afterwards."""
    if dist.is_initialized() or parallel_state.is_initialized():
        raise InputError("this process is in a process group, as during training; load and use a model outside it")
    try:
        yield groups.join(layout, device, seed=0)
    finally:
        groups.leave()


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
