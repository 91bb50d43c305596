"""The weight table: each tensor of a model, with its Hugging Face names. Imports no torch.

One table drives import, fresh values, freezing, parameter counts and the memory check.
"""

import math
from dataclasses import dataclass
from typing import Literal

Part = Literal["language", "vision", "projector"]
# What a matrix product is for. `projector` is a projector that is one linear.
Role = Literal["qkv", "q", "kv", "proj", "fc1", "fc2", "router", "projector", "patch_embedding", "output"]
MLP_ROLES = ("router", "fc1", "fc2")
INPUT_SPLIT_ROLES = ("proj", "fc2")  # Tensor ranks divide the inputs of these, and the outputs of the others.
EMBEDDING_KEY = "language_model.embedding.word_embeddings.weight"
OUTPUT_KEY = "language_model.output_layer.weight"


@dataclass(frozen=True)
class Plain:
    """One published tensor with the same entries in the same order."""

    published_shape: tuple[int, ...] | None = None  # Where it differs from ours.


@dataclass(frozen=True)
class GateUp:
    """Two published tensors, one above the other."""


@dataclass(frozen=True)
class Qkv:
    """Query, key and value, published apart or as one block. Megatron interleaves them by key-value group."""

    groups: int
    queries_per_group: int  # 0 for the key and value of cross-attention.


@dataclass(frozen=True)
class StackedExperts:
    """Published as [experts, in, out]. We hold [experts, out, in], as transformers 5 does for some families."""


Packing = Plain | GateUp | Qkv | StackedExperts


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
    aliases: tuple[str, ...] = ()  # Published names that may hold a copy, as a tied output layer does.
    role: Role | None = None  # Of the matrix of a product.
    rows: str | None = None  # The count of `Work` that it multiplies, where that is not its block's.
    routes: int = 0  # For routed experts: how many each row goes to.
    module: str = ""  # Neighbours with the same one are parameters of one torch module.
    order: int = 0  # Sorted by this, a block's weights are in the order of the model's parameters.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """What a message calls it."""
        return " + ".join(self.published)
