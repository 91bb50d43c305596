"""Llama 3.2 Vision's tower: a local and a global encoder over all of an image's tiles, with aspect-ratio embeddings."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.spec_utils import ModuleSpec

from vlmkit.models.mllama.config import MllamaArchitecture
from vlmkit.models.mllama.inputs import MllamaBatch
from vlmkit.nn.attention import AttentionKind
from vlmkit.nn.context import Windows
from vlmkit.nn.layers import layer_spec
from vlmkit.nn.settings import BuildOptions
from vlmkit.nn.tower import PatchTower, encode


class GatedTable(torch.nn.Module):
    """For each aspect ratio, rows of the tower's width, behind a tanh gate."""

    def __init__(self, ratios: int, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.width = width
        self.table = torch.nn.Parameter(torch.empty(1 + ratios, rows * width, dtype=dtype))
        self.gate = torch.nn.Parameter(torch.empty(1, dtype=dtype))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return F.embedding(rows, self.table.view(-1, self.width)) * self.gate.tanh()


class GatedResidual(torch.nn.Module):
    """Stands where Megatron's layer has its bias-dropout-add."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate = torch.nn.Parameter(torch.empty(1, dtype=dtype))

    def forward(self, training: bool, fused: bool) -> Callable[..., torch.Tensor]:
        def add(output_and_bias: tuple[torch.Tensor, Any], residual: torch.Tensor, dropout: float) -> torch.Tensor:
            output, bias = output_and_bias
            return residual + self.gate.tanh() * (output if bias is None else output + bias)

        return add


class MllamaTower(PatchTower):
    def __init__(self, architecture: MllamaArchitecture, options: BuildOptions) -> None:
        shape, dtype = architecture.tower, options.dtype
        super().__init__(shape, options, 3 * shape.patch**2, architecture.tile_tokens, bias=False)
        self.architecture = architecture
        table = functools.partial(GatedTable, architecture.aspect_ratios, width=shape.hidden, dtype=dtype)
        self.class_embedding = torch.nn.Parameter(torch.empty(shape.hidden, dtype=dtype))
        self.input_tiles = table(architecture.tiles)
        self.tile_positions = table(architecture.tiles * architecture.tile_tokens)
        self.input_norm = torch.nn.LayerNorm(shape.hidden, shape.eps, dtype=dtype)
        self.encoder = self.build_encoder([self._layer(gated=False)] * shape.layers)
        self.output_norm = torch.nn.LayerNorm(shape.hidden, shape.eps, dtype=dtype)
        self.output_tiles = table(architecture.tiles)
        self.global_encoder = self.build_encoder([self._layer(gated=True)] * architecture.global_layers)

    def _layer(self, gated: bool) -> ModuleSpec:
        spec = layer_spec(self.options.backend, AttentionKind(causal=False, rotary=False, windowed=True))
        build_mlp, biased = spec.submodules.mlp, copy.copy(self.config)
        biased.add_bias_linear = True  # Megatron has one switch for attention, which has no biases here, and the MLP.
        spec.submodules.mlp = lambda config, **options: build_mlp(config=biased, **options)
        if gated:
            residual = ModuleSpec(GatedResidual, params={"dtype": self.options.dtype})
            spec.submodules.self_attn_bda = spec.submodules.mlp_bda = residual
        return spec

    def forward(self, batch: MllamaBatch) -> torch.Tensor:
        """Return [own tokens, feature width]: the last output, then the tapped layers' interleaved by channel."""
        images = batch.images
        place, tile = self.shard(images.table_rows).unbind(1)
        patches = self.patch_embedding(self.shard(images.pixels)) + self.input_tiles(tile)
        hidden = torch.where((place == 0).unsqueeze(1), self.class_embedding, patches)
        hidden = hidden + self.tile_positions(tile * self.architecture.tile_tokens + place)
        hidden = hidden + (1 - self.tile_positions.gate.tanh()) * F.embedding(place, self.position_table)
        hidden = self.input_norm(hidden) * self.shard(images.table_weights)[:, :1].to(hidden.dtype)

        context = self.context(images, Windows(images.segments, batch.tower_keys, batch.tower_key_index))
        hidden, *tapped = encode(self.encoder, hidden, context, self.architecture.tapped_layers)
        (hidden,) = encode(self.global_encoder, self.output_norm(hidden) + self.output_tiles(tile), context)
        return torch.cat([hidden, torch.stack(tapped, dim=2).flatten(1)], dim=1)
