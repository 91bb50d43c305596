"""Check the data keys, and make their paths absolute."""

import math
from dataclasses import replace
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.config.files import typed_path
from vlmkit.config.schema import DataConfig
from vlmkit.data.paths import MAX_SAMPLED_FRAMES, checked_path, may_have_splits
from vlmkit.job.job import Task


def checked_data(data: DataConfig, task: Task) -> DataConfig:
    data = _with_absolute_paths(data)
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


def _with_absolute_paths(data: DataConfig) -> DataConfig:
    train, val = (
        given and str(checked_path(given, f"data.{name}={given}"))
        for name, given in (("train", data.train), ("val", data.val))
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
        path = str(checked_path(str(given), "data.blend"))
        blend[path] = blend.get(path, 0) + weight
    return replace(data, train=train, val=val, media_root=root, blend=blend)
