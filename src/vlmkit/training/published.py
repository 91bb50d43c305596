"""A Hugging Face folder or hub id as the source of some of a job's parts."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmkit.models.family import read_architecture
from vlmkit.planning.freeze import published_names
from vlmkit.planning.job import Job
from vlmkit.planning.sources import PARTS, Source, local_folder, source_config
from vlmkit.weights.huggingface import PublishedWeights, weight_files
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import Weight


class PublishedSource:
    """Files that hold only its other parts are neither downloaded nor read."""

    def __init__(self, source: Source, job: Job, table: Mapping[str, Weight]) -> None:
        self.table, self._unused = table, frozenset[str]()
        self._text_models = None
        if (parts := {weight.part for weight in table.values()}) != set(PARTS):
            self._config, origin = source_config(source)
            text_models = job.architecture.text_models()
            if text_models and self._config.get("model_type") in text_models.model_types:
                self._text_models = text_models
            else:
                own = read_architecture(self._config, origin).weights
                self._unused = frozenset(published_names({key: own[key] for key in own if own[key].part not in parts}))
        self._folder = local_folder(source, ["model.safetensors", "model.safetensors.index.json"])
        self.files: dict[str, Path] = {file.name: file for file in weight_files(self._folder, self._unused)}
        local_folder(source, [glob.escape(name) for name in self.files])

    def change(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
        return f"{name} has changed. Restore the files that the run started from"

    def open(self) -> StoredWeights:
        if self._text_models:
            return self._text_models.weights(self._folder, self._config, self.table)
        return PublishedWeights(self._folder, self.table, self._unused)
