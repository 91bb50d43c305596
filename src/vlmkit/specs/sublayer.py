"""What every kind of sublayer states about itself, and the norms and linears that they are made of."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from vlmkit.specs.costs import Flops, Held, Product, TensorSizes
from vlmkit.weights.table import INPUT_SPLIT_ROLES, Packing, Part, Plain, Role, Weight


class Norm(NamedTuple):
    kind: Literal["RMSNorm", "LayerNorm"]
    eps: float

    def weights(self, key_stem: str, published: str, width: int, order: int = 0) -> Iterator[Weight]:
        yield Weight(f"{key_stem}weight", (f"{published}.weight",), (width,), mean=1.0, order=order)
        if self.kind == "LayerNorm":
            yield Weight(f"{key_stem}bias", (f"{published}.bias",), (width,), order=order)


class Stream(NamedTuple):
    """The residual stream that a stack's sublayers read through a norm, and add to."""

    width: int
    norm: Norm
    std: float  # Of a fresh matrix that reads it.
    output_std: float  # Of one that writes to it.


class Sublayer(ABC):
    """A frozen dataclass. `nn/builders.py` has one builder for each kind."""

    @abstractmethod
    def weights(self, stream: Stream) -> Iterator[Weight]:
        """In the order of use, with keys and published names that are relative to the layer."""

    @abstractmethod
    def split_sizes(self) -> Iterator[tuple[str, int]]:
        """The sizes that the tensor ranks must divide, each with what a message calls it."""

    @abstractmethod
    def held(self, products: Sequence[Product], sizes: TensorSizes) -> Held:
        """What its module keeps. `products` has one for each of its weights with a role, as in `flops`."""

    def flops(self, products: Sequence[Product]) -> Iterator[Flops]:
        return (product.flops for product in products)


def linear(
    key: str,
    published: Sequence[str],
    shape: tuple[int, int],
    role: Role,
    std: float,
    *,
    bias: bool = False,
    packing: Packing | None = None,
    split: bool = True,
    order: int = 0,
) -> Iterator[Weight]:
    """`published` names the modules that it joins, and `shape` is [outputs, inputs]. Tensor ranks may `split` it."""
    weights, biases = (tuple(f"{name}.{kind}" for name in published) for kind in ("weight", "bias"))
    whole = Weight(f"{key}.weight", weights, shape, packing=packing or Plain(), module=key, order=order)
    yield replace(whole, split="tensor" if split else None, role=role, std=std)
    if bias:
        yield replace(
            whole,
            key=f"{key}.bias",
            published=biases,
            shape=shape[:1],
            packing=Plain() if isinstance(packing, Plain) else whole.packing,
            split="tensor" if split and role not in INPUT_SPLIT_ROLES else None,
        )


def under(
    key: str, published: str, weights: Iterable[Weight], part: Part, layer: int | None = None
) -> tuple[Weight, ...]:
    """Return weights of relative names as they stand in a model."""
    return tuple(
        replace(
            weight,
            key=f"{key}.{weight.key}",
            published=tuple(f"{published}.{name}" for name in weight.published),
            part=part,
            layer=layer,
        )
        for weight in weights
    )
