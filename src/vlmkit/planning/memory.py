"""The bytes of weights, gradients and optimizer state on each rank. Activations come on top."""

from vlmkit.config.layout import Layout
from vlmkit.models.family import Architecture
from vlmkit.weights.table import EMBEDDING_KEY, Weight

_GRADIENT_BYTES = 4
_ADAM_BYTES = 8
_MASTER_BYTES = 4


def state_bytes(architecture: Architecture, layout: Layout, precision: str, frozen: frozenset[str]) -> list[int]:
    """Return the bytes on one rank of each pipeline stage."""
    weight_bytes = 4 if precision == "fp32" else 2
    optimizer_bytes = _ADAM_BYTES + (0 if precision == "fp32" else _MASTER_BYTES)
    stages = [0.0] * layout.stages
    for weight in architecture.weights.values():
        slices = _slices(weight, layout)
        optimizer_ranks = layout.ranks_per_stage // (slices if weight.split == "expert" else layout.tp)
        per_entry = weight_bytes + (0 if weight.key in frozen else _GRADIENT_BYTES + optimizer_bytes / optimizer_ranks)
        for stage in _stages_of(weight, layout, architecture.decoder.tied):
            stages[stage] += weight.size / slices * per_entry
    return [round(total) for total in stages]


def _slices(weight: Weight, layout: Layout) -> int:
    if weight.split == "expert":
        return layout.ep * layout.etp
    if weight.split == "tensor":
        return layout.tp if weight.part == "language" else layout.encoder_tp
    return 1


def _stages_of(weight: Weight, layout: Layout, tied: bool) -> set[int]:
    if weight.layer is None:
        return {0, layout.stages - 1} if tied and weight.key == EMBEDDING_KEY else {0}
    if weight.layer == -1:
        return {layout.stages - 1}
    return {
        chunk % layout.stages for chunk in range(len(layout.stage_layers)) if weight.layer in layout.layers_of(chunk)
    }
