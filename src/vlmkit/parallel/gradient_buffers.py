"""Who adds a weight's gradient into DDP's buffer for it, `main_grad`: our kernels or its own module, never both."""

from collections.abc import Callable
from typing import Any

import torch

# Transformer Engine's switch and Megatron's. With one on, a module fills the buffer and hands autograd garbage.
_FILLS_ITS_OWN = ("fuse_wgrad_accumulation", "gradient_accumulation_fusion")


def claim_gradient_buffers(wrapped: Any) -> None:
    """Take those of a chunk under DDP that no module fills itself."""
    fillers = (module for module in wrapped.modules() if any(getattr(module, name, False) for name in _FILLS_ITS_OWN))
    taken = {parameter for module in fillers for parameter in module.parameters(recurse=False)}
    for accumulator in wrapped.grad_accs:
        if (parameter := accumulator.variable) not in taken:
            parameter.is_buffer_ours = True
            accumulator.register_prehook(_allow_absent_gradient(parameter))


def gradient_buffer(weight: torch.Tensor) -> torch.Tensor | None:
    """Return the fp32 buffer, if a kernel may add into it in place of giving autograd the gradient."""
    return vars(weight)["main_grad"] if vars(weight).get("is_buffer_ours") else None


def _allow_absent_gradient(parameter: Any) -> Callable[[Any], None]:
    """DDP's hook wants a gradient from autograd. Where all of it is in the buffer, give it a stand-in to pass over."""

    def note(gradients: tuple[torch.Tensor | None]) -> None:
        parameter.grad_added_to_main_grad = gradients[0] is None
        if gradients[0] is None:
            parameter.grad = parameter.detach()

    return note
