"""Fetch the files that a job will read. It imports no torch, so a launcher can do it where the user sees it."""

from collections.abc import Collection, Set
from pathlib import Path

from vlmkit.base.files import read_json
from vlmkit.job.job import Job, Task
from vlmkit.job.sources import (
    PARTS,
    ModelSource,
    is_hub_id,
    local_folder,
    part_sources,
    processor_folder,
    source_config,
    source_of,
)
from vlmkit.job.trainable import published_names
from vlmkit.models.family import read_architecture
from vlmkit.resolve.settle import job_of
from vlmkit.runs.run import Run
from vlmkit.weights.table import Part

_INDEX = "model.safetensors.index.json"


def download_sources(job: Job, has_checkpoint: bool) -> None:
    model, sources = job.config.model, part_sources(job.config.model)
    readers = [source_of(model, "processor")] if model.processor else [sources.get("language"), sources.get("vision")]
    for source in readers:
        if source and is_hub_id(source.name):
            processor_folder(source)
    download_weights(job, has_checkpoint)


def download_weights(job: Job, has_checkpoint: bool) -> None:
    """A checkpoint needs none, except for those that LoRA borrows."""
    sources = part_sources(job.config.model) if job.borrowed or not has_checkpoint else {}
    for source in dict.fromkeys(sources.values()):
        if run := Run.find(source.name):
            download_weights(job_of(run.recorded, Task.EVAL), has_checkpoint=True)
        elif is_hub_id(source.name):
            weights_folder(source, unused_tensors(source, [part for part in sources if sources[part] == source]))


def unused_tensors(source: ModelSource, parts: Collection[Part]) -> frozenset[str]:
    """Return the published names of the source's other parts."""
    if set(parts) == set(PARTS):
        return frozenset()
    settings, origin = source_config(source)
    if "vision_config" not in settings:  # A text model has no other parts.
        return frozenset()
    table = read_architecture(settings, origin).weights
    return frozenset(published_names({key: weight for key, weight in table.items() if weight.part not in parts}))


def weights_folder(source: ModelSource, unused: Set[str]) -> Path:
    """Files that hold only `unused` tensors are not downloaded."""
    index = local_folder(source, [_INDEX], optional=True) / _INDEX
    homes = read_json(index).get("weight_map") if index.is_file() else None
    if not isinstance(homes, dict):
        return local_folder(source, ["model.safetensors"])
    return local_folder(source, sorted({str(file) for name, file in homes.items() if name not in unused}))
