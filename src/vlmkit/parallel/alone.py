"""Megatron's layers need process groups even in a lone process. These last only as long as a call."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from vlmkit.base.errors import InputError
from vlmkit.config.layout import Layout
from vlmkit.parallel import groups


@contextlib.contextmanager
def alone(layout: Layout, device: torch.device) -> Iterator[groups.Grid]:
    """The process is left as it was, and so is free to train afterwards."""
    if dist.is_initialized() or parallel_state.is_initialized():
        raise InputError("this process is in a process group, as during training; load and use a model outside it")
    try:
        yield groups.join(layout, device, seed=0)
    finally:
        groups.leave()
