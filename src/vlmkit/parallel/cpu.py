"""Lets unmodified Megatron-Core run on CPU over gloo. A CUDA run uses only `return_freed_memory`.

Megatron's modules get a stand-in for `torch` in which "cuda" means the CPU, so other libraries see the real thing.
"""

import contextlib
import ctypes
import functools
import importlib
import platform
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from vlmkit.base.process import changed

_CPU = torch.device("cpu")
# Megatron imports these on first use, which would be too late to adapt them.
_LATE_IMPORTS = ("optimizer", "distributed", "pipeline_parallel.schedules", "transformer.moe.moe_layer")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = (1 << 31) - 1  # The most that the setting takes.
_LARGEST_REUSED = 256 << 20  # A larger tensor would leave a hole that little else can fill.
_USUAL = (64 << 20, 32 << 20)  # glibc cannot be asked for the two. Its own tuning ends at these.


class _NoStream(contextlib.nullcontext[None]):
    """A stream, an event and a stream's context, for work that is already done when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self) -> "_NoStream":
        return self

    def synchronize(self, *args: Any) -> None: ...

    wait_stream = wait_event = record = wait = synchronize


def _module_like(original: types.ModuleType, **changes: Any) -> types.ModuleType:
    module = types.ModuleType(original.__name__)
    vars(module).update(vars(original), __getattr__=functools.partial(getattr, original), **changes)
    return module


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _uneven_all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    outputs[group.rank()].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _uneven_reduce_scatter(output: torch.Tensor, inputs: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    output.copy_(total.split([len(part) for part in inputs])[group.rank()])


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """gloo copies a whole buffer twice to exchange it, in place, within a group of one."""

    def exchange(output: torch.Tensor, tensor: torch.Tensor, *, group: Any, **options: Any) -> Any:
        if group.size() > 1 or options.get("async_op") or output.data_ptr() != tensor.data_ptr():
            return collective(output, tensor, group=group, **options)
        return None

    return exchange


@contextlib.contextmanager
def adapted_megatron() -> Iterator[contextlib.ExitStack]:
    """Yield what undoes the patches, to which more can be added."""
    for name in _LATE_IMPORTS:
        importlib.import_module(f"megatron.core.{name}")
    # The CUDA generator gets a CPU generator of its own, as Megatron takes the two to be independent.
    generator = torch.Generator()
    rng: dict[str, Any] = {
        "get_rng_state": lambda device=None: generator.get_state(),
        "manual_seed": generator.manual_seed,
    }
    cuda = _module_like(
        torch.cuda,
        current_device=lambda: _CPU,
        is_current_stream_capturing=lambda: False,
        random=_module_like(torch.cuda.random, **rng),
        **rng,
        **dict.fromkeys(("Stream", "Event", "stream", "current_stream", "synchronize"), _NoStream),
    )
    stand_in = _module_like(
        torch,
        cuda=cuda,
        distributed=_module_like(dist, all_gather=_uneven_all_gather, reduce_scatter=_uneven_reduce_scatter),
        **{name: _on_cpu(getattr(torch, name)) for name in ("zeros", "ones", "empty", "full", "tensor", "arange")},
    )
    replacements: dict[str, Any] = {
        "_set_cuda_rng_state": lambda state, **_: generator.set_state(state),
        "maybe_move_tensor_to_cpu": lambda value, as_numpy=False, **_: (
            value.numpy() if as_numpy and torch.is_tensor(value) else value
        ),
        # Megatron has Transformer Engine's in a process that may also use a GPU.
        "USING_PYTORCH_OPTIMIZER": True,
        "get_cpu_offload_context": None,
        "te_general_gemm": None,
    }
    with contextlib.ExitStack() as undo:
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.core") and module is not None:
                names = vars(module)
                changes = {key: value for key, value in replacements.items() if key in names}
                if names.get("torch") is torch:
                    changes["torch"] = stand_in
                undo.enter_context(changed(names, changes))
        buffers = vars(sys.modules["megatron.core.distributed.param_and_grad_buffer"])
        exchanges = ("dist_reduce_scatter_func", "dist_all_gather_func")
        undo.enter_context(changed(buffers, {name: _unless_alone(buffers[name]) for name in exchanges}))
        yield undo


@contextlib.contextmanager
def tensors_pass_as_cuda() -> Iterator[None]:
    """Megatron's optimizers sort parameters by `Tensor.type()`, and know only the CUDA names."""
    real = torch.Tensor.type

    def cuda_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real(tensor, *args, **kwargs)
        return f"torch.cuda.{result.rsplit('.', 1)[1]}" if isinstance(result, str) else result

    torch.Tensor.type = cuda_name  # type: ignore[assignment]
    try:
        yield
    finally:
        del torch.Tensor.type  # torch's own is inherited.


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Reuse the activations' memory. glibc would return it, and fault it in again at each step."""
    _set_thresholds(_KEPT_BYTES, _LARGEST_REUSED)
    try:
        yield
    finally:
        _set_thresholds(*_USUAL)
        return_freed_memory()


def _set_thresholds(kept: int, largest_reused: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, kept)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_reused)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
