"""A Hugging Face folder or hub id as the source of some of a job's parts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmkit.job.job import Job
from vlmkit.job.sources import PARTS, ModelSource, source_config
from vlmkit.resolve.downloads import unused_tensors, weights_folder
from vlmkit.weights.huggingface import PublishedWeights, weight_files
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import Weight


class PublishedSource:
    """Files that hold only its other parts are neither downloaded nor read."""

    def __init__(self, source: ModelSource, job: Job, table: Mapping[str, Weight]) -> None:
        parts = {weight.part for weight in table.values()}
        self.table, self._unused, self._text_models = table, unused_tensors(source, parts), None
        if parts != set(PARTS):
            self._config, text_models = source_config(source)[0], job.architecture.text_models()
            if text_models and self._config.get("model_type") in text_models.model_types:
                self._text_models = text_models
        self._folder = weights_folder(source, self._unused)
        self.files: dict[str, Path] = {file.name: file for file in weight_files(self._folder, self._unused)}

    def change(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
        return f"{name} has changed. Restore the files that the run started from"

    def open(self) -> StoredWeights:
        if self._text_models:
            return self._text_models.weights(self._folder, self._config, self.table)
        return PublishedWeights(self._folder, self.table, self._unused)
