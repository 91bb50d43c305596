"""Check the data keys, and make their paths absolute."""

import math
from pathlib import Path

from vlmkit.config.sections.data import DataConfig
from vlmkit.errors import InputError
from vlmkit.planning.job import Task


def settle_data(data: DataConfig, task: Task) -> None:
    for name in ("train", "val", "media_root"):
        if given := getattr(data, name):
            path = Path(given).expanduser().absolute()
            if not (path.is_dir() if name == "media_root" else path.is_file()):
                wanted = "folder" if name == "media_root" else "file"
                hint = "give the JSONL file in it" if path.is_dir() else "check the path"
                raise InputError(f"data.{name}={given}: there is no {wanted} {path}; {hint}")
            setattr(data, name, str(path))
    if task == Task.EVAL and data.train and not data.val:
        raise InputError("there is nothing to evaluate on; add data.val=FILE")
    if data.min_pixels and data.min_pixels > (data.max_pixels or math.inf):
        raise InputError(f"data.min_pixels={data.min_pixels} is above data.max_pixels; lower it")
