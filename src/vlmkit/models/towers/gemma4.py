"""Gemma 4's tower: whole images of any shape, whose squares of patches are averaged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.models.settings import Settings, SmallSizes, rotary_settings
from vlmkit.models.towers.tower import Tower
from vlmkit.specs.layers import AttentionNames, Mlp, MlpNames, Norm
from vlmkit.specs.sandwich import MLP_NORM, ClippedMlp, NormedAttention, SandwichLayer
from vlmkit.specs.stack import Block, Rotary, Stack
from vlmkit.weights.table import Plain, Weight

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # The processor scales each image, even up, to nearly one of these.
USUAL_BUDGET = 280


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower(Tower):
    module = "vlmkit.models.towers.encoders:Gemma4Encoder"

    positions: int  # Entries of the learned table, for each of the two axes.
    standardized: bool  # Whether saved numbers shift and scale each channel of its output.

    @property
    def output_width(self) -> int:
        return self.encoder.hidden

    def blocks(self) -> Iterator[Block]:
        width = self.encoder.hidden
        table = self.position_table(
            "patch_embedder.position_embedding_table", 2 * self.positions, self.encoder.init_std
        )
        yield self.block(
            "patches",
            *self.patch_embedding("patch_embedder.input_proj", None, bias=False),
            replace(table, packing=Plain((2, self.positions, width))),
        )
        yield from self.layer_blocks(self.encoder, "encoder", "encoder.layers")
        if self.standardized:
            means = {"std_bias": 0.0, "std_scale": 1.0}
            buffers = (Weight(name, (name,), (width,), mean=mean, buffer=True) for name, mean in means.items())
            yield self.block("projector", *buffers)

    def budget_within(self, pixels: float | None, most: int = TOKEN_BUDGETS[-1]) -> int:
        """The largest budget of tokens whose images have so many pixels at most, or else the smallest."""
        tokens = min(most, pixels / (self.patch * self.merge) ** 2 if pixels else most)
        return max((budget for budget in TOKEN_BUDGETS if budget <= tokens), default=TOKEN_BUDGETS[0])

    def span(self, image_tokens: float, data: DataConfig) -> float:
        budget = self.budget_within(data.max_pixels) if data.max_pixels else USUAL_BUDGET
        return min(image_tokens, budget) * self.patches_per_token


def read_gemma4_tower(vision: Settings, published: str) -> Gemma4Tower:
    vision.require(hidden_activation="gelu_pytorch_tanh", attention_dropout=0.0, is_causal=False, output_proj_dims=None)
    rotary, theta = rotary_settings(vision, default_theta=100.0)
    if rotary.get("rope_type") != "default":  # Which a tower takes as axial.
        rotary.require(rope_type="axial")
    heads, kv_heads = vision.size("num_attention_heads", 12), vision.size("num_key_value_heads", 12)
    if heads % kv_heads:
        vision.refuse("num_key_value_heads", f"does not divide the {heads} attention heads")
    if (size := vision.size("head_dim", 64)) % 4:
        vision.refuse("head_dim", "must be a multiple of 4, for a rotary embedding along two axes")
    clipped = vision.flag("use_clipped_linears", False)

    def modules(*names: str) -> tuple[str, ...]:  # Each wraps its linear, with bounds or without.
        return tuple(name if clipped else f"{name}.linear" for name in names)

    *qkv, output = modules(*(f"self_attn.{letter}_proj" for letter in "qkvo"))
    gate, up, down = modules("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    names, ffn = AttentionNames(qkv=tuple(qkv), output=output), vision.size("intermediate_size", 3072)
    layer = SandwichLayer(
        NormedAttention(heads, kv_heads, size, names, causal=False, clipped=clipped),
        (ClippedMlp if clipped else Mlp)(ffn, "gelu_pytorch_tanh", True, MlpNames((gate, up), down, MLP_NORM)),
    )
    encoder = Stack(
        stack=(layer,) * vision.size("num_hidden_layers", 16),
        hidden=vision.size("hidden_size", 768),
        norm=Norm("RMSNorm", vision.number("rms_norm_eps", 1e-6)),
        init_std=vision.number("initializer_range", 0.02),
        rotary=Rotary(theta, adjacent_pairs=False),
    )
    return Gemma4Tower(
        published=published,
        encoder=encoder,
        patch=vision.size("patch_size", 16),
        merge=vision.size("pooling_kernel_size", 3),
        positions=vision.size("position_embedding_size", 10240),
        standardized=vision.flag("standardize", False),
    )


def small_gemma4_tower(sizes: SmallSizes) -> dict[str, Any]:
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), sizes.tower_heads)
    widths = {"head_dim": 8, "hidden_size": 8 * sizes.tower_heads, "intermediate_size": 24 * sizes.tower_heads}
    return heads | widths | {"num_hidden_layers": 2, "patch_size": 8}
