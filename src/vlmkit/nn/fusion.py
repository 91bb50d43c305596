"""Small formulas that `torch.compile` turns into one kernel each: C++ on the CPU, and Triton on a GPU.

Their arguments are tensors and constants. A tensor of two axes or more has a row for each token, and only that count
may change without compiling again.
"""

import contextlib
import functools
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from vlmkit.base.errors import RunError
from vlmkit.base.process import changed

_VARIANTS = 256  # Of one formula, by its widths and types. torch stops at 8.
_OPTIONS: dict[str, Any] = {"compile_threads": 1}  # Or each rank would start a pool of compilers.
_state: dict[str, Any] = {"is_on": False, "but": ()}


def fusing(is_on: bool, but: Collection[str] = ()) -> contextlib.AbstractContextManager[Any]:
    """`but` names the kernels whose plain form is the faster on this device."""
    return changed(_state, {"is_on": is_on, "but": but})


def is_fusing(kernel: str | None = None) -> bool:
    return _state["is_on"] and kernel not in _state["but"]


def compiler_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return what this machine lacks to make kernels, if anything."""
    try:
        with fusing(True):
            _trial(torch.ones(2, 2, device=device, dtype=dtype))
    except Exception as error:  # Each of torch, Triton and the compiler has its own.
        return _lack(str(error.__cause__ or error))
    return None


def _lack(error: str) -> str:
    if "Python.h" in error:
        return "Python's header files are missing (apt install python3-dev)"
    if any(words in error for words in ("C++ compiler", "C compiler")):
        return "there is no C++ compiler (apt install g++, or set CXX)"
    cause, *_ = error.split("\n\n")  # Advice on debugging torch follows.
    return f"torch.compile fails here ({textwrap.shorten(cause, 200)})"


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    """For a formula that needs no gradient, such as one in a backward pass."""
    kernel = functools.cache(lambda: torch.compile(formula, fullgraph=True, dynamic=False, options=_OPTIONS))

    @functools.wraps(formula)
    def run(*arguments: Any) -> Any:
        # torch takes 0 and 1 for special, and would compile for each.
        if not is_fusing() or any(len(each) < 2 for each in arguments if _has_rows(each)):
            return formula(*arguments)
        with _compiling():
            return kernel()(*map(_of_any_length, arguments))

    return run


def _has_rows(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.ndim > 1


def _of_any_length(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    tensor = argument.view(argument.shape).detach()  # The view evens out the strides of axes of one entry.
    if _has_rows(tensor):
        torch._dynamo.mark_dynamic(tensor, 0)
    return tensor


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    limits = torch._dynamo.config.patch(recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS)
    try:
        with limits, torch.no_grad():
            yield
    except torch._dynamo.exc.TorchDynamoException as error:
        raise RunError(f"{_lack(str(error))}; train.compile=false trains without fused kernels") from error


@compiled
def _trial(rows: torch.Tensor) -> torch.Tensor:
    return rows + 1


def fused(formula: Callable[..., Any]) -> Callable[..., Any]:
    """For a formula that changes nothing in place. Compiled or not, only its inputs are kept for the backward pass."""
    values = compiled(formula)

    @compiled
    def gradients(wanted: tuple[int, ...], count: int, *given: Any) -> tuple[torch.Tensor, ...]:
        """`given` is the formula's `count` arguments, and then the gradients of its results."""

        def of_wanted(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            results = formula(*(tensors[wanted.index(at)] if at in wanted else given[at] for at in range(count)))
            return results if isinstance(results, tuple) else (results,)

        return torch.func.vjp(of_wanted, *(given[at] for at in wanted))[1](given[count:])

    @functools.wraps(formula)
    def run(*arguments: Any) -> Any:
        return _Fused.apply(values, gradients, *arguments) if torch.is_grad_enabled() else values(*arguments)

    return run


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Callable[..., Any], gradients: Callable[..., Any], *arguments: Any) -> Any:
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in arguments))
        ctx.gradients, ctx.constants = gradients, [None if torch.is_tensor(each) else each for each in arguments]
        return values(*arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        arguments = [constant if tensor is None else tensor for tensor, constant in pairs]
        wanted = tuple(at for at, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed)
        found = ctx.gradients(wanted, len(arguments), *arguments, *(each.contiguous() for each in upstream))
        return None, None, *(found[wanted.index(at)] if at in wanted else None for at in range(len(arguments)))
