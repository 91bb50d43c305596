"""What every vision tower states about itself: its weights, its module, and how much work its images are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings
from vlmkit.specs.costs import ImageWork, pairs_within
from vlmkit.specs.layers import Attention, Norm, linear, under
from vlmkit.specs.stack import Block, Layer, Place, Rotary, Stack
from vlmkit.weights.table import Plain, Weight

if TYPE_CHECKING:
    from vlmkit.data.batch import PackedBatch


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    # As `module:class`, since it needs torch. It takes a micro-batch, and gives this rank's rows of `output_width`.
    module: ClassVar[str]
    outer_settings: ClassVar[tuple[str, ...]] = ()  # Its settings that stand beside `vision_config`.

    published: str  # The module in which the family keeps it.
    encoder: Stack
    patch: int  # Pixels along one side of a patch.
    merge: int  # Patches along one side of the square that becomes one image token.

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """In the order of use."""

    @abstractmethod
    def span(self, image_tokens: float, data: DataConfig) -> float:
        """Return the patches that attend to each other, in a sample with so many image tokens."""

    @property
    def output_width(self) -> int:
        return self.encoder.hidden * self.merge**2

    @property
    def patch_values(self) -> int:
        return 3 * self.patch**2

    @property
    def patches_per_token(self) -> float:
        return self.merge**2

    def split_sizes(self) -> list[tuple[str, int]]:
        """The sizes that `encoder_tp` must divide, each with what a message calls it."""
        return [(f"vision {what}", size) for what, size in self.encoder.split_sizes]

    def usual_share(self, sample_tokens: int) -> float:
        """The share of a sample's tokens that is taken to be images, unless the user says otherwise."""
        return 0.5

    def sample_work(self, tokens: float, image_tokens: float, data: DataConfig) -> ImageWork:
        patches = image_tokens * self.patches_per_token
        return ImageWork(patches, image_tokens, patches * self.span(image_tokens, data))

    def batch_work(self, batch: "PackedBatch") -> ImageWork:
        """Reads the host's numbers alone, and leaves out the padding."""
        features, lengths = batch.images.features, batch.images.segments.lengths
        patches = round(features * self.patches_per_token)
        return ImageWork(patches, features, pairs_within(patches, lengths, lengths))

    def block(self, place: Place, *weights: Weight) -> Block:
        """Takes keys and published names that are relative to the tower."""
        return Block(place, under("vision_model", self.published, weights, "vision"))

    def layer_blocks(self, stack: Stack, key: str, published: str) -> Iterator[Block]:
        for number, (layer, weights) in enumerate(zip(stack.stack, stack.layer_weights(), strict=True)):
            names = f"vision_model.{key}.layers.{number}", f"{self.published}.{published}.{number}"
            yield Block("tower", under(*names, weights, "vision"), layer)

    def patch_embedding(self, published: str, kernel: tuple[int, ...] | None, bias: bool) -> Iterable[Weight]:
        """A published convolution has a stride equal to its `kernel`, so it is a linear layer on flat patches."""
        shape, std = (self.encoder.hidden, self.patch_values), self.encoder.init_std
        packing = Plain((shape[0], 3, *kernel) if kernel else None)
        key = "patch_embedding"
        return linear(key, [published], shape, "patch_embedding", std, bias=bias, packing=packing, split=False)

    def position_table(self, published: str, rows: int, std: float) -> Weight:
        return Weight("position_table", (published,), (rows, self.encoder.hidden), std=std, order=-2)

    def class_embedding(self) -> Weight:
        width = self.encoder.hidden
        return Weight("class_embedding", ("class_embedding",), (width,), std=width**-0.5, order=-1)

    def norm(self, key: str, published: str) -> Iterable[Weight]:
        return self.encoder.norm.weights(f"{key}.", published, self.encoder.hidden)


def read_encoder(vision: Settings, layer: Layer, layers: int, eps: float, rotary: Rotary | None = None) -> Stack:
    norm, std = Norm("LayerNorm", eps), vision.number("initializer_range", 0.02)
    assert isinstance(layer.mixer, Attention)
    return Stack(stack=(layer,) * layers, hidden=layer.mixer.width, norm=norm, init_std=std, rotary=rotary)
