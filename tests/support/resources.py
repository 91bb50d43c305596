"""What real steps take: the bytes of state, the peak of live tensors, and FLOPs by torch's counter."""

import contextlib
import gc
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from vlmkit.parallel.cpu_kernels import MultiplyInFp32
from vlmkit.planning.memory import State
from vlmkit.weights.four_bit import stored_tensors

aten = torch.ops.aten


class LiveBytes(TorchDispatchMode):
    """Follows every storage that an operator returns, until it is freed. What a kernel uses inside is not seen."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._sizes, self._mapped = {}, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is aten.set_.source_Storage:  # A file that safetensors has mapped, which is not the device's memory.
            self._mapped.add(result.untyped_storage())
        for tensor in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.untyped_storage() not in self._mapped:
                self.note(tensor)
        return result

    def note(self, tensor):
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _forget(self, key):
        self.now -= self._sizes.pop(key)


def peak_of_steps(build, batches):
    """Return the most bytes of tensors alive from `build()`, which gives an engine, to the end of a second step."""
    gc.collect()
    # Where the processor has no bf16, the products convert pieces of their inputs. That counts as inside the kernel.
    with mock.patch("torch.cpu._is_avx512_bf16_supported", return_value=True), MultiplyInFp32(), LiveBytes() as live:
        engine = build()
        optimizer = engine.prepare_training()
        optimizer.state_tensors()  # Adam's moments, as the first step would leave them.
        optimizer.set_steps_taken(1)
        for batch in batches:
            batch.map(lambda tensor: live.note(tensor) or tensor)
        engine.accumulate_gradients(batches)
        optimizer.step()
    return live.peak


def state_of(engine, optimizer):
    """Return the bytes of the storages behind the parameters, the gradients and the optimizer's own tensors."""

    def storages(tensors):
        return {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}

    tensors = [parameter for chunk in engine.chunks for parameter in chunk.parameters()]
    parameters = storages(each for tensor in tensors for each in stored_tensors(tensor))
    gradients = storages(each.main_grad for each in tensors if each.requires_grad)
    state = storages(placed.local for placed in optimizer.state_tensors())
    own = sum(size for key, size in state.items() if key not in parameters)
    return State(sum(parameters.values()), sum(gradients.values()), own)


def _attention(query, key, causal, mask):
    """Pairs that are masked do not count."""
    (batch, heads, queries, size), keys = query.shape, key.shape[2]
    pairs = queries * keys - causal * keys * (keys - 1) // 2 if mask is None else int(mask.isfinite().sum())
    return 4 * batch * heads * size * pairs


def _forward(query, key, value, dropout=0, is_causal=False, attn_mask=None, **_):
    return _attention(query, key, is_causal, attn_mask)


def _backward(_, query, key, value, out, lse, dropout, is_causal, attn_mask=None, **__):
    return 2 * _attention(query, key, is_causal, attn_mask)


_forward._get_raw = _backward._get_raw = True  # The counter then gives them tensors, and not shapes.


def _grouped(left, right, *_, **__):
    """Rows by a stack of matrices, or the weight gradient, whose inner axis is cut into groups."""
    return 2 * left[-2] * left[-1] * right[-1]


# What torch's counter has no formula for. As is usual for MFU, attention's backward pass is twice its forward pass.
_FORMULAS = {
    aten._grouped_mm: _grouped,
    aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1],
    aten._scaled_dot_product_flash_attention_for_cpu: _forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _backward,
}


def flop_counter():
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    counter.mod_tracker = _NoModules()  # Its hooks on every module add nodes to the graph.
    return counter


class _NoModules(contextlib.nullcontext):
    parents = frozenset({"Global"})

    def __exit__(self, *error):
        return None
