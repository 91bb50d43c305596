"""Fetch the files that a job will read. It imports no torch, so a launcher can do it where the user sees it."""

from collections.abc import Collection, Container
from pathlib import Path

from vlmkit.base.files import read_json
from vlmkit.config.schema import DataConfig
from vlmkit.data.paths import is_hub_dataset
from vlmkit.data.splits import select
from vlmkit.job import sources
from vlmkit.job.job import Job, Task
from vlmkit.job.trainable import published_names
from vlmkit.models.donors import is_foreign, read_donor
from vlmkit.resolve.data import data_paths
from vlmkit.resolve.settle import job_of, second_job
from vlmkit.runs.run import Run
from vlmkit.weights.table import Names, Part

_INDEX = "model.safetensors.index.json"


def download_sources(job: Job, has_checkpoint: bool) -> None:
    model, by_part = job.config.model, sources.part_sources(job.config.model)
    readers = [by_part.get("language"), by_part.get("vision")]
    for source in [sources.source_of(model, "processor")] if model.processor else readers:
        if source and sources.is_hub_id(source.name):
            sources.processor_folder(source)
    download_weights(job, has_checkpoint)
    if job.config.second_model:
        download_sources(second_job(job), has_checkpoint=False)


def download_data(data: DataConfig) -> None:
    """Fetch the splits that `split_sources` will ask the hub for."""
    for path in filter(is_hub_dataset, data_paths(data)):
        if path == data.train or path in (data.blend or ()):
            select(Path(path), data.split or "train", data.subset, required=True)
        if path == data.val or not (data.val or data.val_fraction):
            found = select(Path(path), data.val_split or "val", data.subset, required=bool(data.val_split))
            if path == data.val and not found:
                select(Path(path), None, data.subset, required=True)


def download_weights(job: Job, has_checkpoint: bool) -> None:
    """A checkpoint needs none, except for those that LoRA borrows."""
    by_part = sources.part_sources(job.config.model) if job.borrowed or not has_checkpoint else {}
    for source in dict.fromkeys(by_part.values()):
        if run := Run.find(source.name):
            download_weights(job_of(run.recorded, Task.EVAL), has_checkpoint=True)
        elif sources.is_hub_id(source.name):
            weights_folder(source, unused_tensors(job, source, [part for part in by_part if by_part[part] == source]))


def unused_tensors(job: Job, source: sources.ModelSource, parts: Collection[Part]) -> Names:
    """Return the published names of the source's other parts, and those that only an export reads."""
    if set(parts) == set(sources.PARTS):
        return job.architecture.carried
    settings, origin = sources.source_config(source)
    donor = read_donor(settings, origin)
    # A foreign tower may have more layers than we take. Any other surplus is an error.
    ours = job.architecture.weights if is_foreign(settings, job.architecture) else donor.tables[0]
    taken = {key for key, weight in ours.items() if weight.part in parts}
    own = {
        name for table in donor.tables for name in published_names({key: table[key] for key in taken & table.keys()})
    }
    others = {name for table in donor.tables for name in published_names(table)} - own
    return Names(donor.spare_globs, frozenset(own), frozenset(others))


def weights_folder(source: sources.ModelSource, unused: Container[str]) -> Path:
    """Files that hold only `unused` tensors are not downloaded."""
    index = sources.local_folder(source, [_INDEX], optional=True) / _INDEX
    homes = read_json(index).get("weight_map") if index.is_file() else None
    if not isinstance(homes, dict):
        return sources.local_folder(source, ["model.safetensors"])
    return sources.local_folder(source, sorted({str(file) for name, file in homes.items() if name not in unused}))
