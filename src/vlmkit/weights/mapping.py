"""Turn a weight's published tensors into ours, and back."""

from collections.abc import Sequence

import torch

from vlmkit.weights.table import GateUp, Plain, Qkv, StackedExperts, Weight


def published_shapes(weight: Weight) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in to_published(weight, torch.empty(weight.shape, device="meta"))]


def from_published(weight: Weight, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    match weight.packing:
        case Plain():
            return tensors[0].reshape(weight.shape)
        case GateUp():
            return torch.cat(list(tensors))
        case Qkv(groups=groups):
            parts = tensors if len(tensors) > 1 else tensors[0].chunk(3)
            return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
        case StackedExperts():
            return tensors[0].mT


def to_published(weight: Weight, tensor: torch.Tensor) -> list[torch.Tensor]:
    match weight.packing:
        case Plain(published_shape=shape):
            return [tensor.reshape(shape or weight.shape)]
        case GateUp():
            return list(tensor.chunk(2))
        case Qkv(groups=groups, queries_per_group=queries):
            by_head = tensor.unflatten(0, (groups, queries + 2, -1))
            parts = [part.flatten(0, 2) for part in by_head.split([queries, 1, 1], dim=1) if part.numel()]
            return parts if len(weight.published) > 1 else [torch.cat(parts)]
        case StackedExperts():
            return [tensor.mT]
