"""The batch of a model whose text attends to images that lie beside it."""

from dataclasses import dataclass

import torch

from vlmkit.data.batch import PackedBatch, Segments


@dataclass(frozen=True)
class CrossBatch(PackedBatch):
    """Each image has two segments in `images`: its real tiles, then its padding tiles and the empty tokens."""

    tower_keys: Segments  # What each of those segments attends to, as stretches of `tower_key_index`.
    tower_key_index: torch.Tensor
    cross_queries: Segments  # Spans of text that see the same tiles.
    cross_keys: Segments
    cross_key_index: torch.Tensor  # Into the tower's tokens.
    cross_gates: torch.Tensor  # [length, 2]: whether a token takes the cross-attention's output, and the MLP's.
