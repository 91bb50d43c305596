"""LoRA on Megatron's linears and our grouped experts, under every layout."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel as regions

from vlmkit.base.process import changed
from vlmkit.config.schema import PeftConfig
from vlmkit.nn.linear import linear
from vlmkit.nn.moe import GroupedExperts
from vlmkit.parallel.groups import place_in_tower, tag
from vlmkit.weights.four_bit import four_bit_of
from vlmkit.weights.placement import Placed, Slab, placed_parameters
from vlmkit.weights.stored import spread_outputs
from vlmkit.weights.table import Adapter, Weight, pieces, splits_inputs

_KERNEL_MULTIPLE = 8  # Grouped products need rows of a multiple of 16 bytes.


def add_adapters(chunk: Any, adapters: Sequence[Adapter], peft: PeftConfig) -> None:
    """Attach those whose base weight is in this chunk. `adapter_parameters` gives their matrices, to be filled."""
    owners = {weight: module for module in chunk.modules() for weight in module.parameters(recurse=False)}
    held = {placed.key: placed.local for placed in placed_parameters([chunk])}
    for base, group in itertools.groupby(adapters, lambda adapter: adapter.base):
        if base.key not in held:
            continue
        weight, owner = held[base.key], owners[held[base.key]]
        if isinstance(owner, GroupedExperts):
            owner.adapters["down" if splits_inputs(base) else "gate_up"] = ExpertLora(list(group), peft, weight, owner)
            continue
        owner.lora = LinearLora(list(group), peft, weight, owner)
        owner.register_forward_hook(_add_update)
        if base.part != "language":
            place_in_tower(owner.lora, chunk.grid)


def adapter_parameters(chunks: Sequence[torch.nn.Module]) -> list[Placed]:
    modules = (module for chunk in chunks for module in chunk.modules() if isinstance(module, _Lora))
    return [placed for module in modules for placed in module.placed]


@contextlib.contextmanager
def adapters_off(chunks: Sequence[torch.nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in (module for chunk in chunks for module in chunk.modules() if isinstance(module, _Lora)):
            undo.enter_context(changed(vars(module), {"is_on": False}))
        yield


def _add_update(owner: Any, inputs: tuple[torch.Tensor], output: Any) -> Any:
    if isinstance(output, tuple):  # Megatron's linears also return their bias.
        return owner.lora(inputs[0], output[0]), *output[1:]
    return owner.lora(inputs[0], output)


class _Lora(torch.nn.Module):
    """The adapters on one of our matrices, which run as one."""

    is_on = True

    def __init__(self, adapters: list[Adapter], peft: PeftConfig) -> None:
        super().__init__()
        self.adapters, self.base = adapters, adapters[0].base
        self.scale, self.dropout = peft.alpha / peft.rank, peft.dropout
        self.placed: list[Placed] = []

    def _hold(self, weight: Weight, like: torch.Tensor, splits: dict[int, dist.ProcessGroup]) -> torch.Tensor:
        """Make this rank's block of a matrix, whose axes are divided among these groups."""
        shape, offset = list(weight.shape), [0] * len(weight.shape)
        for axis, group in splits.items():
            shape[axis] //= group.size()
            offset[axis] = group.rank() * shape[axis]
        parameter = torch.nn.Parameter(like.new_zeros(shape, device=(four_bit_of(like) or like).device))
        if splits:
            regions.set_tensor_model_parallel_attributes(parameter, True, max(splits), 1)
        self.register_parameter(f"matrix_{len(self.placed)}", parameter)
        self.placed.append(Placed(weight.key, weight.shape, parameter, (Slab(tuple(offset), tuple(shape), 0),)))
        return parameter

    def _matrices(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return itertools.batched((placed.local for placed in self.placed), 2)  # type: ignore[return-value]

    def _joined(self, pairs: list[tuple[torch.Tensor, torch.Tensor]], slices: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one `a` and one `b` that do the work of all."""
        if len(pieces(self.base)) == 1:
            return pairs[0]
        spread = (spread_outputs(adapter, b, slices) for adapter, (_, b) in zip(self.adapters, pairs, strict=True))
        return torch.cat([a for a, _ in pairs], dim=-2), torch.cat(list(spread), dim=-1)

    def _dropped(self, inputs: torch.Tensor, stream: int) -> torch.Tensor:
        """Ranks with the same `stream` drop the same entries, however many numbers each has drawn before."""
        if not (self.training and self.dropout):
            return inputs
        seed = int(torch.randint(1 << 40, (), device="cpu"))  # Recompute puts the host's generator back.
        generator = torch.Generator(inputs.device).manual_seed(seed + stream)
        kept = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - self.dropout, generator=generator)
        return inputs * kept / (1 - self.dropout)

    def _save_to_state_dict(self, *details: Any) -> None:
        """Megatron would take these for its linear's own, and place them wrongly."""


class LinearLora(_Lora):
    """Between `a` and `b`, the narrow product crosses the tensor ranks as the linear's wide one does."""

    def __init__(self, adapters: list[Adapter], peft: PeftConfig, weight: torch.Tensor, owner: Any) -> None:
        super().__init__(adapters, peft)
        group: Any = (getattr(owner, "tp_group", None) or owner._tp_group) if self.base.split else None
        self.group = group
        self.slices = group.size() if group else 1
        self.splits_tokens = self.slices > 1 and owner.sequence_parallel
        self.same_inputs = self.slices > 1 and not (self.splits_tokens or splits_inputs(self.base))
        has_own_rows = self.splits_tokens
        if not group and self.base.part == "language":  # Each tensor rank applies all of it to its stream.
            has_own_rows = vars(weight)["sequence_parallel"]
            self.same_inputs = not has_own_rows
        for adapter in adapters:
            for matrix, axis in ((adapter.a, 1), (adapter.b, 0)):
                parameter = self._hold(matrix, weight, {axis: group} if matrix.split else {})
                if has_own_rows and not matrix.split:
                    tag(parameter, sum_gradients_across_tp_domain=True)

    def forward(self, inputs: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        if not self.is_on:
            return output
        a, b = self._joined(list(self._matrices()), self.slices)
        narrow = linear(self._dropped(inputs, 0 if self.same_inputs else dist.get_rank()), a) * self.scale
        if self.slices > 1:
            narrow = self._exchange()(narrow, group=self.group)
        return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), b.T).view_as(output)

    def _exchange(self) -> Any:
        if splits_inputs(self.base):
            if self.splits_tokens:
                return regions.reduce_scatter_to_sequence_parallel_region
            return regions.reduce_from_tensor_model_parallel_region
        if self.splits_tokens:
            return regions.gather_from_sequence_parallel_region
        return regions.copy_to_tensor_model_parallel_region


class ExpertLora(_Lora):
    """Expert-tensor ranks each store a slice even of the matrix that all need, so that its gradients add up."""

    def __init__(self, adapters: list[Adapter], peft: PeftConfig, weight: torch.Tensor, owner: GroupedExperts) -> None:
        super().__init__(adapters, peft)
        self.group = owner.groups.expt_tp
        for adapter in adapters:
            for matrix, axis in ((adapter.a, 2), (adapter.b, 1)):
                parameter = self._hold(matrix, weight, {0: owner.groups.ep, axis: self.group})
                tag(parameter, allreduce=vars(weight)["allreduce"])

    def forward(self, tokens: torch.Tensor, output: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        if not self.is_on:
            return output
        a, b = self._joined(list(self._matrices()), self.group.size())
        a, b = (a, self._whole(b, 1)) if splits_inputs(self.base) else (self._whole(a, 2), b)
        if padding := -a.shape[1] % _KERNEL_MULTIPLE:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        narrow = linear(self._dropped(tokens, dist.get_rank()), a, ends=ends) * self.scale
        return output + linear(narrow, b, ends=ends)

    def _whole(self, matrices: torch.Tensor, axis: int) -> torch.Tensor:
        if self.group.size() == 1:
            return matrices
        slices = matrices.transpose(0, axis).contiguous()
        return regions.gather_from_sequence_parallel_region(slices, group=self.group).transpose(0, axis).contiguous()
