"""LoRA's rows of the weight table. Imports no torch.

Megatron holds q, k and v as one matrix, and gate and up as another. Each published piece still has its own adapter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vlmkit.weights.table import INPUT_SPLIT_ROLES, Plain, Qkv, StackedExperts, Weight

_ADAPTED_ROLES = ("qkv", "q", "kv", "proj", "fc1", "fc2", "projector")


@dataclass(frozen=True)
class Adapter:
    """Adds alpha / rank x b @ a to one piece of `base`. For routed experts, both have a leading axis of experts."""

    base: Weight
    module: str  # Its Hugging Face name. The halves of the experts' `gate_up_proj` are `gate_proj` and `up_proj`.
    piece: int  # Of `pieces(base)`.
    a: Weight  # [rank, inputs]
    b: Weight  # [the piece's outputs, rank]


def splits_inputs(linear: Weight) -> bool:
    """Whether tensor ranks divide this linear's inputs, rather than its outputs."""
    return linear.role in INPUT_SPLIT_ROLES


def pieces(weight: Weight) -> dict[str, int]:
    """Return the modules that a linear's weight is made of, each with its outputs. Other weights have none."""
    if weight.role not in _ADAPTED_ROLES:
        return {}
    modules, outputs = [name.removesuffix(".weight") for name in weight.published], weight.shape[-2]
    shares = [1] * len(modules)
    match weight.packing:
        case StackedExperts() if not splits_inputs(weight):
            modules, shares = [modules[0].replace("gate_up", half) for half in ("gate", "up")], [1, 1]
        case Qkv(queries_per_group=queries) if len(modules) == 3:
            shares = [queries, 1, 1]
    return {module: outputs * share // sum(shares) for module, share in zip(modules, shares, strict=True)}


def possible_adapters(base: Weight, rank: int) -> Iterator[Adapter]:
    modules, experts, inputs = pieces(base), base.shape[:-2], base.shape[-1]
    for piece, (module, outputs) in enumerate(modules.items()):
        # Tensor ranks split the matrix that touches the split side, and each hold the other. Experts split both.
        a_split = base.split if experts or splits_inputs(base) else None
        b_split = base.split if experts or not splits_inputs(base) else None
        packing = base.packing if len(modules) == 1 and isinstance(base.packing, Qkv) else Plain()
        stem = f"{base.key.removesuffix('weight')}lora_{piece}"
        # The spread of peft's uniform start.
        a = Weight(
            f"{stem}.a", (f"{module}.lora_A.weight",), (*experts, rank, inputs), base.part, std=(3 * inputs) ** -0.5
        )
        b = Weight(f"{stem}.b", (f"{module}.lora_B.weight",), (*experts, outputs, rank), base.part, packing)
        yield Adapter(
            base,
            module,
            piece,
            replace(a, split=a_split, layer=base.layer),
            replace(b, split=b_split, layer=base.layer),
        )
