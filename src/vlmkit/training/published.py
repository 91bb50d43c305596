"""A Hugging Face folder or hub id as the source of some of a job's parts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmkit.planning.job import Job
from vlmkit.planning.sources import Source, local_folder
from vlmkit.weights.huggingface import PublishedWeights, weight_files
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import Weight


class PublishedSource:
    def __init__(self, source: Source, job: Job, table: Mapping[str, Weight]) -> None:
        self.table = table
        self._folder = local_folder(source.key, source.name, ("model*.safetensors", "model.safetensors.index.json"))
        self.files: dict[str, Path] = {file.name: file for file in weight_files(self._folder)}

    def change(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
        return f"{name} has changed. Restore the files that the run started from"

    def open(self) -> StoredWeights:
        return PublishedWeights(self._folder, self.table)
