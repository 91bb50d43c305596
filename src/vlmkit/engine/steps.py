"""The replaceable parts of a step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from vlmkit.data.batch import PackedBatch
from vlmkit.nn.loss_sum import Loss

ModelTransform = Callable[[torch.nn.Module], None]


def default_data_step(batch: PackedBatch, device: torch.device) -> PackedBatch:
    return batch.to(device)


def default_forward_step(model: torch.nn.Module, batch: PackedBatch) -> Loss | torch.Tensor:
    """The last pipeline chunk returns a Loss that is a sum over tokens; the others return their message."""
    return model(batch)


@dataclass(frozen=True)
class StepFunctions:
    data_step: Callable[[PackedBatch, torch.device], PackedBatch] = default_data_step
    forward_step: Callable[[torch.nn.Module, PackedBatch], Loss | torch.Tensor] = default_forward_step
    # Changes each chunk in place, after its weights are loaded and frozen and before DDP and the optimizer see it.
    model_transform: ModelTransform | None = None
