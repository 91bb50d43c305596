"""Images' features as rows, which can be kept and given to any batch that shows those images.

They are the projector's output, or the tower's where the feature cache holds that and the model `projects_later`.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from vlmkit.data.batch import PackedBatch
from vlmkit.models.towers.tower import Tower
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.parallel.groups import Grid
from vlmkit.parallel.sequence import own_shard, take


def rows_of(
    output: torch.Tensor | list[torch.Tensor], model: VisionLanguageModel, tower: Tower, projects_later: bool
) -> torch.Tensor:
    """One for each feature of the tower's output. A tower's list becomes an axis of levels."""
    if not projects_later:
        return model.projected(output)
    if isinstance(output, torch.Tensor):
        return output.reshape(-1, tower.output_width)
    return torch.stack([level.reshape(-1, tower.output_width) for level in output], dim=1)


def with_rows(batch: PackedBatch, rows: torch.Tensor, model: VisionLanguageModel, projects_later: bool) -> PackedBatch:
    """Takes the rows of all the batch's images. It gets what the model's `image_features` would give this rank."""
    shards, by_patch = model.grid.layout.sequence_shards, model.language_model.shape.cross_layers
    length = len(batch.images.pixels) if by_patch else -(-max(len(rows), 1) // shards) * shards
    if length > len(rows):
        rows = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, length - len(rows)))
    own = take(rows, own_shard(model.grid), model.grid)
    if projects_later:
        own = model.projected(own if own.ndim == 2 else [level.contiguous() for level in own.unbind(1)])
    return replace(batch, images=replace(batch.images, encoded=own))


def on_all(flags: list[bool], grid: Grid) -> list[bool]:
    """Which are true on all the ranks that share a micro-batch."""
    if grid.layout.sequence_shards == 1:
        return flags
    least = torch.tensor(flags, dtype=torch.int32, device=grid.device)
    dist.all_reduce(least, dist.ReduceOp.MIN, group=grid.decoder.tp_cp)
    return least.bool().tolist()
