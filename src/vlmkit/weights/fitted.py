"""The weights of another model's part, made to fit ours: more tokens, another image size, or the other rotary."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import EMBEDDING_KEY, PositionGrid, Qkv, Weight


class FittedWeights(StoredWeights):
    def __init__(self, stored: StoredWeights, table: Mapping[str, Weight], to_adjacent_pairs: bool) -> None:
        """`table` is ours. What `stored` holds of it must pass `can_fit`."""
        self._stored, self._table, self._to_adjacent_pairs = stored, table, to_adjacent_pairs

    def read(self, key: str) -> torch.Tensor:
        weight, tensor = self._table[key], self._stored.read(key)
        if self._to_adjacent_pairs and weight.part == "language" and isinstance(weight.packing, Qkv):
            return _with_adjacent_pairs(tensor, weight.packing)
        if tensor.shape == weight.shape:
            return tensor
        return (_scaled if isinstance(weight.packing, PositionGrid) else _with_new_rows)(tensor, weight.shape[0])


def can_fit(theirs: Weight, table: Mapping[str, Weight]) -> bool:
    ours, embedding = table[theirs.key], table.get(EMBEDDING_KEY)
    is_by_token = embedding and len(ours.shape) == 2 and theirs.shape[0] < ours.shape[0] == embedding.shape[0]
    may_differ = is_by_token or isinstance(ours.packing, PositionGrid)
    return theirs.shape[1:] == ours.shape[1:] if may_differ else theirs.shape == ours.shape


def _with_adjacent_pairs(qkv: torch.Tensor, packing: Qkv) -> torch.Tensor:
    """Llama's rotary turns channel i with i + half, and Llama 4's 2i with 2i + 1.

    Queries and keys are reordered alike, so their products stay the same.
    """
    turned, values = qkv.unflatten(0, (packing.groups, packing.queries_per_group + 2, -1)).tensor_split([-1], dim=1)
    paired = turned.unflatten(2, (2, -1)).transpose(2, 3).flatten(2, 3)
    return torch.cat([paired, values], dim=1).flatten(0, 2)


def _with_new_rows(table: torch.Tensor, rows: int) -> torch.Tensor:
    """Each new row is the mean of its own share of the old ones: they differ, and none can have the top logit."""
    shares = min(rows - len(table), len(table))
    means = [table[row % shares :: shares].mean(0, dtype=torch.float64) for row in range(rows - len(table))]
    return torch.cat([table, torch.stack(means).to(table.dtype)])


def _scaled(table: torch.Tensor, rows: int) -> torch.Tensor:
    """As transformers' `interpolate_pos_encoding`."""
    side, new_side = math.isqrt(len(table)), math.isqrt(rows)
    class_token, grid = table.float().tensor_split([len(table) - side**2])
    grid = F.interpolate(grid.T.reshape(1, -1, side, side), (new_side, new_side), mode="bicubic")
    return torch.cat([class_token, grid.flatten(2)[0].T])
