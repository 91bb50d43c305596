"""Pipeline messages of any length, whose shapes each stage works out from the batch."""

from collections.abc import Callable
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.transformer import TransformerConfig

from vlmkit.parallel.groups import Grid

Shape = tuple[int, int, int]


class PlannedCommunicator(P2PCommunicator):
    """Serves one step.

    Megatron's own sends each shape ahead of its tensor. That makes the host wait for the device, and it deadlocks an
    interleaved pipeline with as many micro-batches as stages.
    """

    def __init__(
        self, grid: Grid, config: TransformerConfig, micro_batches: int, shape_into: Callable[[int, int], Shape]
    ) -> None:
        """`shape_into(micro_batch, chunk)` is the shape of the message that a chunk receives."""
        super().__init__(grid.decoder.pp, config)
        chunks, last = grid.chunks, len(grid.layout.stage_layers) - 1
        order = get_schedule_table(micro_batches, len(chunks), grid.layout.stages)
        self._activations = (shape_into(batch, chunks[turn]) for batch, turn in order if chunks[turn] > 0)
        self._gradients = (
            shape_into(batch, chunks[-1 - turn] + 1) for batch, turn in order if chunks[-1 - turn] < last
        )

    def _communicate_shapes(
        self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape | None, Shape | None]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
