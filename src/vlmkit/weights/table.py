"""The weight table: each tensor of a model and of LoRA's adapters, with its Hugging Face names. Imports no torch.

One table drives import, fresh values, freezing, parameter counts and the memory check.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

Part = Literal["language", "vision", "projector"]
# What a matrix product is for. `projector` is a projector that is one linear.
Role = Literal[
    "qkv", "q", "kv", "proj", "fc1", "fc2", "router", "layer_input", "projector", "patch_embedding", "output"
]
MLP_ROLES = ("router", "fc1", "fc2")
INPUT_SPLIT_ROLES = ("proj", "fc2")  # Tensor ranks divide the inputs of these, and the outputs of the others.
EMBEDDING_KEY = "language_model.embedding.word_embeddings.weight"
OUTPUT_KEY = "language_model.output_layer.weight"
BLOCK, SCALE_BLOCK = 64, 256  # In 4 bits: the entries that share a scale, and the scales that share one of theirs.
_ADAPTED_ROLES = ("qkv", "q", "kv", "proj", "fc1", "fc2", "layer_input", "projector")


@dataclass(frozen=True)
class Plain:
    """One published tensor with the same entries in the same order."""

    published_shape: tuple[int, ...] | None = None  # Where it differs from ours.


@dataclass(frozen=True)
class PositionGrid(Plain):
    """A square of positions, row by row, after any class token's. It can be scaled to another size of image."""


@dataclass(frozen=True)
class GateUp:
    """Two published tensors, one above the other."""


@dataclass(frozen=True)
class Qkv:
    """Query, key and value, published apart or as one block. Megatron interleaves them by key-value group."""

    groups: int
    queries_per_group: int  # 0 for the key and value of cross-attention.


@dataclass(frozen=True)
class Interleaved:
    """Published tensors of one or more sections each. Ours has a slice of every section, group after group."""

    groups: int
    sections: tuple[tuple[int, ...], ...]  # For each published tensor, the rows that its sections have in a group.
    published_row: tuple[int, ...] | None = None  # The shape of a row, where it differs from ours.


@dataclass(frozen=True)
class StackedExperts:
    """We hold [experts, out, in], as transformers 5 does for some families."""

    transposed: bool = True  # Whether they are published as [experts, in, out].


Packing = Plain | GateUp | Qkv | Interleaved | StackedExperts


@dataclass(frozen=True)
class Weight:
    key: str  # In checkpoints, under every layout and backend.
    published: tuple[str, ...]
    shape: tuple[int, ...]
    part: Part = "language"
    packing: Packing = Plain()
    split: Literal["tensor", "expert"] | None = None
    layer: int | None = None  # A decoder layer; -1 follows the last one, and None precedes the first.
    std: float = 0.0  # Fresh values are normal with this spread around `mean`.
    mean: float = 0.0
    buffer: bool = False  # Saved with the parameters, but not counted among them, and never trained.
    aliases: tuple[str, ...] = ()  # Published names that may hold a copy, as a tied output layer does.
    role: Role | None = None  # Of the matrix of a product.
    rows: str | None = None  # The count of `Work` that it multiplies, where that is not its block's.
    routes: int = 0  # For routed experts: how many each row goes to.
    module: str = ""  # Neighbours with the same one are parameters of one torch module.
    unused: bool = False  # transformers' class holds it and no logit depends on it, so it never trains.
    order: int = 0  # Sorted by this, a block's weights are in the order of the model's parameters.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_transposed(self) -> bool:
        """Whether it is a stack of experts that is published otherwise than we hold it."""
        return self.packing == StackedExperts(transposed=True)

    @property
    def name(self) -> str:
        """What a message calls it."""
        return " + ".join(self.published)


@dataclass(frozen=True)
class Names:
    """Published names: those `listed`, and those that match a glob and are not `excepted`."""

    globs: tuple[str, ...] = ()
    excepted: frozenset[str] = frozenset()
    listed: frozenset[str] = frozenset()

    def __contains__(self, name: object) -> bool:
        matches = name not in self.excepted and any(fnmatchcase(str(name), glob) for glob in self.globs)
        return matches or name in self.listed


@dataclass(frozen=True)
class AllBut:
    names: Container[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.names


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
    """Return the modules that a linear's weight is made of, each with its outputs. Other weights have none.

    Megatron holds q, k and v as one matrix, and gate and up as another. Each published piece has its own adapter.
    """
    if weight.role not in _ADAPTED_ROLES:
        return {}
    modules, outputs = [name.removesuffix(".weight") for name in weight.published], weight.shape[-2]
    shares = [1] * len(modules)
    match weight.packing:
        case StackedExperts() if not splits_inputs(weight):
            modules, shares = [modules[0].replace("gate_up", half) for half in ("gate", "up")], [1, 1]
        case Qkv(queries_per_group=queries) if len(modules) == 3:
            shares = [queries, 1, 1]
        case Interleaved(sections=sections):
            shares = list(map(sum, sections))
    return {module: outputs * share // sum(shares) for module, share in zip(modules, shares, strict=True)}


def held_blocks(inputs: int, own: int) -> int:
    """In 4 bits: the blocks of a row that each rank keeps, to have its `own` of the `inputs` among them."""
    return max(-(-(start + own) // BLOCK) - start // BLOCK for start in range(0, inputs, own))


def four_bit_bytes(weight: Weight, slices: int = 1, expert_ranks: int = 1) -> int:
    """What one of the tensor ranks holds, of one of the expert ranks' matrices."""
    matrices, (rows, inputs) = math.prod(weight.shape[:-2]) // expert_ranks, weight.shape[-2:]
    own_rows, own_inputs = (rows, inputs // slices) if splits_inputs(weight) else (rows // slices, inputs)
    parts = [rows] if weight.split == "expert" else pieces(weight).values()
    scales = sum(-(-each * inputs // (BLOCK * SCALE_BLOCK)) * (SCALE_BLOCK + 4) + 4 for each in parts)
    return matrices * (own_rows * (held_blocks(inputs, own_inputs) * BLOCK // 2 + 4) + scales)


def possible_adapters(base: Weight, rank: int) -> Iterator[Adapter]:
    modules, experts, inputs = pieces(base), base.shape[:-2], base.shape[-1]
    for piece, (module, outputs) in enumerate(modules.items()):
        # Tensor ranks split the matrix that touches the split side, and each hold the other. Experts split both.
        a_split = base.split if experts or splits_inputs(base) else None
        b_split = base.split if experts or not splits_inputs(base) else None
        packing: Packing = base.packing if len(modules) == 1 and isinstance(base.packing, Qkv) else Plain()
        if isinstance(base.packing, Interleaved):
            packing = Interleaved(base.packing.groups, (base.packing.sections[piece],))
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
