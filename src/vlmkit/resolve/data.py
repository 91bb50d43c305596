"""Check the data keys, and make their paths absolute."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.config.files import typed_path
from vlmkit.config.schema import DataConfig
from vlmkit.data.paths import MAX_SAMPLED_FRAMES, checked_path, is_hub_dataset, may_have_splits
from vlmkit.data.splits import pinned
from vlmkit.job.job import Task


def checked_data(data: DataConfig, task: Task, recorded: DataConfig | None = None) -> DataConfig:
    """A run that resumes keeps the commits of the hub's datasets that it has `recorded`."""
    data = _with_absolute_paths(data, data_paths(recorded) if recorded else [])
    if data.val_split and data.val_fraction:
        raise InputError("data.val_split and data.val_fraction are both set; keep one, and unset the other")
    if data.prompt and data.question_key:
        raise InputError(f"data.prompt and data.question_key are both set; write {{{data.question_key}}} in the prompt")
    if data.train and data.blend:
        raise InputError("data.train and data.blend are both set; keep one, and set the other to null")
    if data.val and data.val_fraction:
        raise InputError("data.val and data.val_fraction are both set; keep one: data.val=null or data.val_fraction=0")
    if data.val_fraction >= 1:
        raise InputError(f"data.val_fraction={data.val_fraction} must be a share below 1, such as 0.05")
    if data.max_skipped > 1:
        raise InputError(f"data.max_skipped={data.max_skipped} must be a share of 1 or less, such as 0.05")
    if data.min_pixels and data.min_pixels > (data.max_pixels or math.inf):
        raise InputError(f"data.min_pixels={data.min_pixels} is above data.max_pixels; lower it")
    if (data.video_max_frames or 0) > MAX_SAMPLED_FRAMES:
        raise InputError(f"data.video_max_frames={data.video_max_frames} must be at most {MAX_SAMPLED_FRAMES}")
    only_trains = data.train and not may_have_splits(Path(data.train))
    if task == Task.EVAL and only_trains and not (data.val or data.val_fraction):
        raise InputError("there is nothing to evaluate on; add data.val=FILE or data.val_fraction=0.05")
    return data


def data_paths(data: DataConfig) -> list[str]:
    return [path for path in (data.train, data.val, *(data.blend or ())) if path]


def _with_absolute_paths(data: DataConfig, recorded: Sequence[str]) -> DataConfig:
    def settled(given: str, origin: str) -> str:
        return pinned(given, recorded) if is_hub_dataset(given) else str(checked_path(given, origin))

    train, val = (
        given and settled(given, f"data.{name}={given}") for name, given in (("train", data.train), ("val", data.val))
    )
    root = data.media_root and str(typed_path("data.media_root", data.media_root))
    if root and not Path(root).is_dir():
        raise InputError(f"data.media_root={data.media_root}: there is no folder {root}; check the path")
    blend: dict[str, float] = {}
    for given, weight in (data.blend or {}).items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise InputError(
                f"data.blend: {given} has the weight {weight}; give each path a number above 0, "
                "as in 'data.blend={a.jsonl:3,b.parquet:1}'"
            )
        path = settled(str(given), "data.blend")
        blend[path] = blend.get(path, 0) + weight
    return replace(data, train=train, val=val, media_root=root, blend=blend)
