"""All that differs between the CPU and a GPU. `launcher.accelerator` chooses one, and layers ask it for kernels."""

import contextlib
import importlib.util
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention
from torch.nn.attention import varlen

from vlmkit.base.hardware import LOSS_CHUNK_ENTRIES
from vlmkit.data.batch import Segments
from vlmkit.parallel import band_kernels, cpu, cpu_kernels
from vlmkit.parallel.band import Band
from vlmkit.parallel.gradient_buffers import gradient_buffer

_VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_NORM_PIECE, _SUM_PIECE = 1 << 20, 1 << 10
_FEW_ROWS = 16
_FLASH_HEAD_SIZES = range(8, 257, 8)
_AMPERE = (8, 0)  # Earlier GPUs have no attention kernel for bf16.


class Accelerator:
    """Plain torch. Each kind of device overrides what it does better, or cannot do."""

    loss_chunk_entries: int
    collectives: str  # torch.distributed's backend.
    is_host = False
    faster_uncompiled: tuple[str, ...] = ()  # Kernels, by the names that they give `is_fusing`.
    rotates_as_complex = False  # Whether a complex product beats working on every other channel.

    def selected(self, device: torch.device) -> AbstractContextManager[Any]:
        """Within this, `device` is the current one. Leaving puts torch's random numbers back as they were."""
        return torch.random.fork_rng([])

    def running_megatron(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def building_optimizer(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def fast_products(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return nullcontext()

    def keep_freed_memory(self) -> None:
        """Have the steps to come reuse their memory, until `running_megatron` is left."""

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments, causal: bool
    ) -> list[Tensor]:
        """Takes [length, heads, size], and returns it in stretches. Neighbours of one size go through as a batch."""
        pairs = itertools.groupby(zip(queries.lengths, keys.lengths, strict=True))
        runs = [(len(list(run)), *sizes) for sizes, run in pairs]
        query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
        split = query.split(query_sizes), key.split(key_sizes), value.split(key_sizes)
        outputs = []
        for run, *parts in zip(runs, *split, strict=True):
            q, k, v = (part.unflatten(0, (run[0], -1)).transpose(1, 2) for part in parts)
            outputs.append(self._batched_attention(q, k, v, causal).transpose(1, 2).flatten(0, 1))
        return outputs

    def banded_attention(self, query: Tensor, key: Tensor, value: Tensor, band: Band) -> Tensor:
        """Takes the band's queries, of which there are some, and the keys and values of all rows."""
        raise NotImplementedError

    def _batched_attention(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        grouped = query.shape[1] > key.shape[1]
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=grouped)

    def add_product(self, buffer: Tensor, left: Tensor, right: Tensor) -> None:
        """`buffer` is fp32."""
        if left.dtype == buffer.dtype:
            buffer.addmm_(left, right)
        else:
            buffer.add_(left @ right)

    def grouped_product(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """Each matrix takes its own stretch of the rows."""
        if len(rows) == 0:  # The kernel refuses an empty input, and the other ranks still wait for our backward pass.
            return rows @ matrices[0]
        return F.grouped_mm(rows, matrices, offs=ends)

    def grouped_gradient(self, gradient: Tensor, rows: Tensor, ends: Tensor, buffer: Tensor | None) -> Tensor | None:
        """Return the gradient of a grouped product's matrices, or None where it was added into `buffer`."""
        if len(rows) == 0:
            return rows.new_zeros(len(ends), gradient.shape[1], rows.shape[1])
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # Blackwell's kernel leaves those matrices unwritten.
        return F.grouped_mm(gradient.T, rows, offs=ends).masked_fill_(is_idle.view(-1, 1, 1), 0)

    def sum_rows(self, rows: Tensor, index: Tensor, count: int) -> Tensor:
        """Add row i into row index[i] of `count` rows, in fp32 and in rising order of i."""
        places, order = index.sort(stable=True)
        starts = torch.searchsorted(places, torch.arange(count, device=index.device))
        return F.embedding_bag(order, rows.detach(), starts, mode="sum")

    def rms_norm(self, hidden: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
        return F.rms_norm(hidden, hidden.shape[-1:], weight, eps)

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        return F.embedding(ids, table)

    def long_product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """For sums as long as a vocabulary, with a few large terms and many tiny ones."""
        return rows @ matrix

    def squares(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """Return tensors of one shape, which add up to the squared length of all the vectors together."""
        return [torch.stack(torch._foreach_norm(list(vectors))).square()] if vectors else []


class Cuda(Accelerator):
    collectives, loss_chunk_entries = "nccl", LOSS_CHUNK_ENTRIES["cuda"]

    @contextlib.contextmanager
    def selected(self, device: torch.device) -> Iterator[None]:
        devices = range(torch.cuda.device_count())  # A seed reaches all.
        with torch.cuda.device(device), torch.random.fork_rng(devices), self._newest_flash_attention():
            yield

    @staticmethod
    def has_flash_attention_3() -> bool:
        """It is for Hopper alone, where it is the faster, and comes in a package of its own."""
        return torch.cuda.get_device_capability()[0] == 9 and bool(importlib.util.find_spec("flash_attn_interface"))

    @contextlib.contextmanager
    def _newest_flash_attention(self) -> Iterator[None]:
        """torch then sends `varlen_attn` to it. A choice that the user's script has made stands."""
        with contextlib.ExitStack() as undo:
            if self.has_flash_attention_3() and not attention.current_flash_attention_impl():
                attention.activate_flash_attention_impl("FA3")
                undo.callback(attention.restore_flash_attention_impl)
            yield

    @staticmethod
    def has_flash_attention(dtype: torch.dtype, head_size: int) -> bool:
        """Without it, samples go through SDPA's memory-efficient kernel, a run of equal lengths at a time."""
        suits = dtype != torch.float32 and head_size in _FLASH_HEAD_SIZES
        return suits and torch.cuda.get_device_capability() >= _AMPERE

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments, causal: bool
    ) -> list[Tensor]:
        flash = self.has_flash_attention(query.dtype, query.shape[-1])
        groups = query.shape[1] // key.shape[1]
        # The other kernel takes no grouped heads, and SDPA would fall back to a dense matrix.
        if groups > 1 and not (flash and _VARLEN_TAKES_GROUPS):
            key, value, groups = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1), 1
        if not flash:
            return super().attention(query, key, value, queries, keys, causal)
        bounds = (queries.boundaries, keys.boundaries, max(queries.lengths), max(keys.lengths))
        options: dict[str, Any] = {"enable_gqa": True} if groups > 1 else {}
        # With no window at all, torch picks cuDNN, which plans anew for each mix of lengths.
        options["window_size"] = (-1, 0) if causal else (max(bounds[2:]),) * 2
        output: Any = varlen.varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), *bounds, **options)
        return [output]

    def banded_attention(self, query: Tensor, key: Tensor, value: Tensor, band: Band) -> Tensor:
        flash, groups = self.has_flash_attention(query.dtype, query.shape[-1]), query.shape[1] // key.shape[1]
        if groups > 1 and not (flash and _VARLEN_TAKES_GROUPS):
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        if flash:
            return band_kernels.with_flash(query, key, value, band)
        dtype = query.dtype if torch.cuda.get_device_capability() >= _AMPERE else torch.float32
        return band_kernels.with_sdpa(query.to(dtype), key.to(dtype), value.to(dtype), band).to(query.dtype)

    def _batched_attention(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        dtype = query.dtype if torch.cuda.get_device_capability() >= _AMPERE else torch.float32
        return super()._batched_attention(query.to(dtype), key.to(dtype), value.to(dtype), causal).to(query.dtype)

    def add_product(self, buffer: Tensor, left: Tensor, right: Tensor) -> None:
        """cuBLAS adds its fp32 sums straight into the buffer, with no bf16 gradient between."""
        if left.dtype == buffer.dtype or torch.cuda.get_device_capability() < _AMPERE:
            super().add_product(buffer, left, right)
        else:
            torch.addmm(buffer, left, right, out_dtype=buffer.dtype, out=buffer)


class Cpu(Accelerator):
    collectives, loss_chunk_entries = "gloo", LOSS_CHUNK_ENTRIES["cpu"]
    is_host = rotates_as_complex = True
    faster_uncompiled = ("norm", "loss", "adjacent rotary")

    @contextlib.contextmanager
    def running_megatron(self) -> Iterator[None]:
        with cpu.adapted_megatron() as self._undo:
            yield

    def building_optimizer(self) -> AbstractContextManager[Any]:
        return cpu.tensors_pass_as_cuda()

    def fast_products(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        is_slow = dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()
        return cpu_kernels.MultiplyInFp32() if is_slow else nullcontext()

    def keep_freed_memory(self) -> None:
        self._undo.enter_context(cpu.keeping_freed_memory())

    def banded_attention(self, query: Tensor, key: Tensor, value: Tensor, band: Band) -> Tensor:
        return band_kernels.TiledOnCpu.apply(query, key, value, band)

    def _batched_attention(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        if causal and query.shape[2] in cpu_kernels.WORTHWHILE_LENGTHS:
            return cpu_kernels.BlockedCausalAttention.apply(query, key, value)
        return super()._batched_attention(query, key, value, causal)

    def grouped_gradient(self, gradient: Tensor, rows: Tensor, ends: Tensor, buffer: Tensor | None) -> Tensor | None:
        if buffer is None or buffer.dtype != rows.dtype:
            return super().grouped_gradient(gradient, rows, ends, buffer)
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()  # The grouped product is such a loop too.
        for matrix, own_gradient, own_rows in zip(buffer, gradient.split(sizes), rows.split(sizes), strict=True):
            matrix.addmm_(own_gradient.T, own_rows)
        return None

    def sum_rows(self, rows: Tensor, index: Tensor, count: int) -> Tensor:
        """The CPU adds in order anyway, and its `embedding_bag` does not round bf16's ties to even."""
        return rows.new_zeros(count, rows.shape[1], dtype=torch.float32).index_add_(0, index, rows.float()).to(rows)

    def rms_norm(self, hidden: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
        return cpu_kernels.FusedRMSNorm.apply(hidden, weight, eps)

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        if gradient_buffer(table) is None:
            return super().look_up(ids, table)
        return cpu_kernels.LookupIntoBuffer.apply(ids, table)

    def long_product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """With few rows, BLAS keeps one running sum, in which the tiny terms are lost."""
        if len(rows) >= _FEW_ROWS or rows.dtype != torch.float32:
            return rows @ matrix
        pieces = zip(rows.split(_SUM_PIECE, dim=1), matrix.split(_SUM_PIECE), strict=True)
        return torch.stack([left @ right for left, right in pieces]).sum(dim=0)

    def squares(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """In pieces, as one long fp32 sum drifts by more than two layouts may differ."""
        return [piece.dot(piece) for vector in vectors for piece in vector.split(_NORM_PIECE)]


_CPU, _CUDA = Cpu(), Cuda()


def accelerator_of(device: torch.device) -> Accelerator:
    """A model on the meta device, which holds no values, is built as on the CPU."""
    return _CUDA if device.type == "cuda" else _CPU
