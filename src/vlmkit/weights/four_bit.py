"""A frozen linear's weight in NF4 with double quantization, by bitsandbytes' kernels.

Each published matrix, and each routed expert's, is quantized whole, and a rank keeps its share of the codes. So the
values are the same under every layout, and are those that the library gives for that matrix.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from vlmkit.base.errors import NO_QUANTIZER, InputError
from vlmkit.weights.huggingface import from_published, to_published
from vlmkit.weights.placement import Placed, Slab
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import BLOCK, SCALE_BLOCK, StackedExperts, Weight, held_blocks

_ENTRIES_AT_A_TIME = 1 << 22  # On CPU the library takes some twenty bytes for each.


def _library() -> Any:
    try:
        from bitsandbytes import functional
    except ModuleNotFoundError:
        raise InputError(NO_QUANTIZER) from None
    return functional


class _Scales(NamedTuple):
    """The largest magnitude in each block of some matrices, in 8 bits."""

    codes: torch.Tensor  # [matrices, blocks, padded to a multiple of SCALE_BLOCK]
    state: Any  # The library's.
    offsets: torch.Tensor  # [matrices, 1]
    blocks: int

    @classmethod
    def of(cls, scales: torch.Tensor) -> "_Scales":
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # A mean's last bit depends on how it is shared out.
        offsets = torch.stack([each.mean() for each in scales]).unsqueeze(1)
        torch.set_num_threads(threads)
        centered = F.pad(scales - offsets, (0, -scales.shape[1] % SCALE_BLOCK))
        codes, state = _library().quantize_blockwise(centered, blocksize=SCALE_BLOCK)
        return cls(codes, state, offsets, scales.shape[1])

    def values(self) -> torch.Tensor:
        return (_library().dequantize_blockwise(self.codes, self.state) + self.offsets)[:, : self.blocks]


class FourBitWeight:
    """Stands for one rank's parameter, which lies on the meta device."""

    def __init__(self, weight: Weight, placed: Placed, device: torch.device) -> None:
        self._weight, self._blocks, self.device = weight, placed.blocks, device
        self._shape, self._dtype = placed.local.shape, placed.local.dtype
        self._is_stack = isinstance(weight.packing, StackedExperts)
        # A rank's share of the inputs may begin or end within a block, so it keeps the blocks around it.
        start, count = placed.blocks[0].offset[-1], held_blocks(weight.shape[-1], self._shape[-1])
        first = min(start // BLOCK, weight.shape[-1] // BLOCK - count)
        self._held, self._skipped = slice(first, first + count), start - first * BLOCK

    def load(self, whole: torch.Tensor) -> None:
        """`whole` is in our layout, as precise as it is stored."""
        if self._is_stack:
            experts = [number for block in self._blocks for number in range(len(whole))[block.slices[0]]]
            pieces = [whole[(first := min(experts)) : max(experts) + 1]]
            numbers = (
                torch.arange(whole.shape[:2].numel(), device="cpu").view(*whole.shape[:2]) - first * whole.shape[1]
            )
        else:
            pieces = [each.unsqueeze(0) for each in to_published(self._weight, whole)]
            published = torch.arange(len(whole), device="cpu").unsqueeze(1).split([each.shape[1] for each in pieces])
            numbers = from_published(_one_column(self._weight), published).squeeze(1)
        in_order = sorted(self._blocks, key=lambda block: block.start)
        self._rows = torch.cat([numbers[block.slices[:-1]].flatten() for block in in_order]).int().to(self.device)
        codes, scales = zip(*map(self._quantized, pieces), strict=True)
        self._codes, self._scales = torch.cat(codes).index_select(0, self._rows), scales

    def _quantized(self, matrices: torch.Tensor) -> tuple[torch.Tensor, _Scales]:
        """Return the codes of each row's held blocks, two in a byte, and the scales of all blocks."""
        codes, scales, width = [], [], matrices.shape[2]
        for rows in (part for matrix in matrices for part in matrix.split(max(1, _ENTRIES_AT_A_TIME // width))):
            packed, state = _library().quantize_4bit(
                rows.to(self.device).float().contiguous(), blocksize=BLOCK, quant_type="nf4"
            )
            codes.append(packed.view(len(rows), -1, BLOCK // 2)[:, self._held].flatten(1))
            scales.append(state.absmax)
        return torch.cat(codes), _Scales.of(torch.cat(scales).view(len(matrices), -1))

    def dense(self) -> torch.Tensor:
        by_row = torch.cat([each.values().reshape(-1, self._weight.shape[-1] // BLOCK) for each in self._scales])
        scales = by_row[:, self._held].index_select(0, self._rows)
        shape = (len(scales), scales.shape[1] * BLOCK)
        state = _library().QuantState(scales.flatten(), shape, blocksize=BLOCK, quant_type="nf4", dtype=self._dtype)
        values = _library().dequantize_4bit(self._codes.view(-1, 1), state).view(*self._shape[:-1], -1)
        return values[..., self._skipped : self._skipped + self._shape[-1]]

    def tensors(self) -> list[torch.Tensor]:
        parts = ((each.codes, each.state.absmax, each.offsets) for each in self._scales)
        return [self._codes, self._rows, *(tensor for own in parts for tensor in own)]


def _one_column(weight: Weight) -> Weight:
    return replace(weight, shape=(weight.shape[0], 1))


def four_bit_of(parameter: torch.Tensor) -> FourBitWeight | None:
    return vars(parameter).get("four_bit")


def stored_tensors(parameter: torch.Tensor) -> list[torch.Tensor]:
    """What holds its values."""
    return four_bit.tensors() if (four_bit := four_bit_of(parameter)) else [parameter]


class DequantizedWeights(StoredWeights):
    """Reads the weights of `table` as a model that holds them in 4 bits sees them."""

    def __init__(self, stored: StoredWeights, table: Mapping[str, Weight], device: torch.device) -> None:
        self._stored, self._table, self._device = stored, table, device

    def read(self, key: str) -> torch.Tensor:
        whole = self._stored.read(key)
        if key not in self._table:
            return whole
        shape = tuple(whole.shape)
        placed = Placed(key, shape, torch.empty(shape, device="meta"), (Slab((0,) * len(shape), shape, 0),))
        held = FourBitWeight(self._table[key], placed, self._device)
        held.load(whole)
        return held.dense().to(whole.device)
