"""What vision towers share: patch embedding, a learned position table and Megatron's block over packed patches."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules

from vlmkit.data.batch import Patches
from vlmkit.nn.attention import SequenceContext, Windows
from vlmkit.nn.backend import BuildOptions
from vlmkit.nn.builders import layer_module, tower_config
from vlmkit.nn.layers import block_input
from vlmkit.nn.rotary import image_rotation
from vlmkit.parallel.groups import Grid
from vlmkit.parallel.sequence import gather_shards, own_shard, take
from vlmkit.specs.stack import Stack


class PatchEncoder(MegatronModule):
    """Each of the tp x cp ranks takes an equal shard of a micro-batch's patches, wherever the images begin and end."""

    def __init__(self, shape: Stack, options: BuildOptions, patch_values: int, table_rows: int, bias: bool) -> None:
        super().__init__(tower_config(shape, options))
        self.shape, self.options, self._is_pooled = shape, options, False
        self.position_table = torch.nn.Parameter(torch.empty(table_rows, shape.hidden, dtype=options.dtype))
        self.patch_embedding = torch.nn.Linear(patch_values, shape.hidden, bias=bias, dtype=options.dtype)

    def build_encoder(self, shape: Stack) -> TransformerBlock:
        """Subclasses create their modules in the order of use, which is the order in which DDP gathers them."""
        layers = TransformerBlockSubmodules([layer_module(layer, self.options) for layer in shape.stack])
        return TransformerBlock(tower_config(shape, self.options), layers, pg_collection=self.options.grid.tower)

    def build_norm(self) -> torch.nn.LayerNorm:
        return torch.nn.LayerNorm(self.shape.hidden, self.shape.norm.eps, dtype=self.options.dtype)

    @contextlib.contextmanager
    def pooled_over(self, grid: Grid) -> Iterator[None]:
        """Forward passes within this split their patches among all the ranks of a pool."""
        usual, self._is_pooled = self.options, True
        self.options = replace(usual, grid=grid)
        try:
            yield
        finally:
            self.options, self._is_pooled = usual, False

    def shard(self, per_patch: torch.Tensor) -> torch.Tensor:
        own = take(per_patch, own_shard(self.options.grid), self.options.grid)
        return own.clone() if self._is_pooled else own  # A view would keep the whole pool's until the backward pass.

    def embed(self, images: Patches) -> torch.Tensor:
        """Return [own patches, width]."""
        taps = F.embedding(self.shard(images.table_rows), self.position_table)
        positions = (taps * self.shard(images.table_weights).unsqueeze(2)).sum(dim=1)
        return self.patch_embedding(self.shard(images.pixels)) + positions.to(taps.dtype)

    def pick(self, hidden: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        """Return this rank's share of the features. Each joins the patches, of any rank, in its row of `sources`."""
        shards = self.options.grid.layout.sequence_shards
        sources = F.pad(sources, (0, 0, 0, -len(sources) % shards if len(sources) else shards))
        patches = gather_shards(hidden, self.options.grid).index_select(0, self.shard(sources).flatten())
        return patches.view(-1, sources.shape[1] * hidden.shape[1])

    def context(self, images: Patches, windows: Windows | None = None) -> SequenceContext:
        rotary = self.shape.rotary
        rotation = image_rotation(rotary, self.shape.head_dim, images.coordinates) if rotary else None
        pool = self.options.grid.tower.cp if self._is_pooled else None
        return SequenceContext(segments=images.segments, rotation=rotation, windows=windows, pool=pool)


def encode(
    block: TransformerBlock, hidden: torch.Tensor, context: SequenceContext, taps: Sequence[int] = ()
) -> list[torch.Tensor]:
    """Return the last layer's output, then that of each layer in `taps`."""
    output = block(
        block_input(hidden.unsqueeze(1), block), None, packed_seq_params=context, extract_layer_indices=set(taps)
    )
    last, tapped = output if taps else (output, [])
    return [states.squeeze(1) for states in (last, *tapped)]
