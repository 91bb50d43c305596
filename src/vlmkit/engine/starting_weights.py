"""A job's weights, from its checkpoint and its sources. Files are checked here, before any weight is allocated.

Where there is a process group, all ranks call these together.
"""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vlmkit.base.errors import InputError
from vlmkit.engine.ranks import shared_checksums, shared_damage
from vlmkit.job.job import Job, Task, check_same_model
from vlmkit.job.sources import PARTS, ModelSource, part_sources, source_config
from vlmkit.models.donors import Donor, donor_of, is_foreign, read_donor
from vlmkit.resolve.downloads import unused_tensors, weights_folder
from vlmkit.resolve.settle import job_of
from vlmkit.runs.checkpoint_files import STATE_FILE, read_state
from vlmkit.runs.run import Run
from vlmkit.weights.checkpoint import SavedWeights
from vlmkit.weights.fitted import FittedWeights, can_fit
from vlmkit.weights.four_bit import DequantizedWeights
from vlmkit.weights.fresh import FreshWeights
from vlmkit.weights.huggingface import PublishedWeights, tensors_named, weight_files
from vlmkit.weights.placement import Placed
from vlmkit.weights.stored import JoinedWeights, MergedWeights, StoredWeights
from vlmkit.weights.table import EMBEDDING_KEY, OUTPUT_KEY, AllBut, Weight

Fill = Callable[[list[Placed]], None]


def starting_weights(job: Job) -> Fill:
    return BaseWeights(job).fill()


def saved_weights(job: Job, checkpoint: Path) -> StoredWeights:
    """Return every key of `job.weights` as it was at a checkpoint, whose own damage is the caller's to rule out."""
    check_same_model(job, checkpoint)
    saved = SavedWeights(checkpoint)
    check_added_parameters(job, checkpoint, saved, set())
    return JoinedWeights(dict.fromkeys(job.weights, saved) | BaseWeights(job, checkpoint).homes)


def as_trained(job: Job, stored: StoredWeights, but: Container[str] = ()) -> StoredWeights:
    """Return the weights with those that the job held in 4 bits rounded as they were, on a GPU if it had one."""
    rounded = {key: weight for key, weight in job.quantized.items() if key not in but}
    if not rounded:
        return stored
    on_gpu = job.config.launcher.accelerator != "cpu" and torch.cuda.is_available()
    return DequantizedWeights(stored, rounded, torch.device("cuda" if on_gpu else "cpu"))


def carried_tensors(job: Job) -> dict[str, torch.Tensor]:
    """Return the tensors that the job's decoder was published with and has no place for, by their names."""
    source, names = part_sources(job.config.model).get("language"), job.architecture.carried
    if not (source and names.globs):
        return {}
    if run := Run.find(source.name):
        inherited = carried_tensors(job_of(run.recorded, Task.EVAL))
        return {name: tensor for name, tensor in inherited.items() if name in names}
    return tensors_named(weights_folder(source, AllBut(names)), names)


def check_added_parameters(job: Job, checkpoint: Path, saved: SavedWeights, now: set[str]) -> None:
    """Whatever reads a checkpoint calls this. `now` has the keys that a model_transform has added, on any rank."""
    then = {key for key in saved.keys - job.weights.keys() if not key.startswith("optimizer.")}
    if then - now:
        raise InputError(
            f"{checkpoint} holds {min(then - now)}, which a model_transform added, and the model would differ without "
            "it; only vlmkit.train with that transform opens this run"
        )
    if now - then:
        raise InputError(f"{checkpoint} lacks {min(now - then)}, which the model_transform adds; set another run.dir")


class BaseWeights:
    """The weights that a job takes from elsewhere than its checkpoint: with none, all but the adapters."""

    def __init__(self, job: Job, checkpoint: Path | None = None) -> None:
        self._job, self._checkpoint = job, checkpoint
        self._keys: Collection[str] = job.borrowed if checkpoint else job.architecture.weights
        sources = part_sources(job.config.model) if self._keys else {}
        self._sources: dict[ModelSource, _RunSource | PublishedSource] = {}
        for source in dict.fromkeys(sources.values()):
            table = {key: each for key, each in job.architecture.weights.items() if sources.get(each.part) == source}
            run = Run.find(source.name)
            self._sources[source] = _RunSource(source, run, job, table) if run else PublishedSource(source, job, table)
        if checkpoint and self._keys:
            self._check_unchanged(checkpoint)

    @cached_property
    def homes(self) -> dict[str, StoredWeights]:
        homes: dict[str, StoredWeights] = {}
        for found in self._sources.values():
            homes |= dict.fromkeys(found.table, found.open())
        fresh = FreshWeights(self._job.weights, self._job.config.train.seed)
        return {key: homes.get(key, fresh) for key in self._keys}

    def fill(self) -> Fill:
        """The result leaves what the checkpoint holds as it is."""
        homes = self.homes
        return lambda parameters: JoinedWeights(homes).load_into(each for each in parameters if each.key in homes)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint records of the weights that it borrows."""
        return {"base": self._checksums} if self._job.borrowed else {}

    def checksums(self) -> list[dict[str, Any]]:
        """By which to notice other files, or a run's later checkpoint, wherever they lie. All ranks call it."""
        return list(self._checksums.values())

    def stamps(self) -> list[tuple[str, int, int]]:
        """A cheap way to know its files again."""
        files = (file for found in self._sources.values() for file in found.files.values())
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    @cached_property
    def _checksums(self) -> dict[str, dict[str, Any]]:
        sums = iter(shared_checksums([file for found in self._sources.values() for file in found.files.values()]))
        return {source.key: {name: next(sums) for name in found.files} for source, found in self._sources.items()}

    def _check_unchanged(self, checkpoint: Path) -> None:
        saved = read_state(checkpoint)["identity"]["base"]
        for source, found in self._sources.items():
            then, now = saved[source.key], self._checksums[source.key]
            if then != now:
                raise InputError(
                    f"{checkpoint} holds adapters for other base weights than {source} has now: "
                    f"{found.change(then, now)}, or start a new run with another run.dir"
                )


class _RunSource:
    """Another run's latest checkpoint."""

    def __init__(self, source: ModelSource, run: Run, job: Job, table: Mapping[str, Weight]) -> None:
        checkpoint = run.latest_checkpoint()
        if not checkpoint:
            raise InputError(f"{source} is a run with no checkpoint; train it first, or restore its checkpoint")
        self._source, self._run, self._checkpoint, self.table = source, run, checkpoint, table
        self._job = job
        self.files = {checkpoint.name: checkpoint / STATE_FILE}  # It lists the checksums of all the rest.

    def change(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        step, latest = next(iter(then)), self._checkpoint.name
        if step != latest and self._checkpoint.with_name(step).is_dir():
            return f"that run went on from {step} to {latest}. Move its later checkpoints elsewhere"
        return f"its {step} was {'replaced' if step == latest else 'deleted'}. Restore that checkpoint"

    def open(self) -> StoredWeights:
        if found := shared_damage(self._checkpoint):
            raise InputError(
                f"{self._source.key}: {self._checkpoint} is damaged: {found}. Remove it to use the checkpoint before"
            )
        job = job_of(self._run.recorded, Task.EVAL)
        foreign = is_foreign(job.config.model.architecture or {}, self._job.architecture)
        _check_fit(self._source, job.weights, self.table, foreign)
        # An update to a rounded weight would vanish when that is rounded again.
        base = as_trained(job, saved_weights(job, self._checkpoint), but=self._job.quantized)
        stored = MergedWeights(base, job.adapters, job.config.peft)
        return _fitted(stored, donor_of(job.architecture), self._job, self.table) if foreign else stored


class PublishedSource:
    """Files that hold only its other parts are neither downloaded nor read."""

    def __init__(self, source: ModelSource, job: Job, table: Mapping[str, Weight]) -> None:
        parts = {weight.part for weight in table.values()}
        self.table, self._unused, self._source, self._job = table, unused_tensors(job, source, parts), source, job
        config = source_config(source) if parts != set(PARTS) else None
        self._donor = read_donor(*config) if config and is_foreign(config[0], job.architecture) else None
        self._folder = weights_folder(source, self._unused)
        self.files: dict[str, Path] = {file.name: file for file in weight_files(self._folder, self._unused)}

    def change(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        name = next(name for name in {**then, **now} if then.get(name) != now.get(name))
        return f"{name} has changed. Restore the files that the run started from"

    def open(self) -> StoredWeights:
        if not self._donor:
            return PublishedWeights(self._folder, self.table, self._unused)
        theirs = self._as_spelt(self._donor.tables)
        if OUTPUT_KEY in self.table and OUTPUT_KEY not in theirs:  # model.overrides has untied it.
            tied = theirs[EMBEDDING_KEY]
            theirs[EMBEDDING_KEY] = replace(tied, aliases=())
            theirs[OUTPUT_KEY] = replace(tied, key=OUTPUT_KEY, published=tied.aliases, aliases=())
        _check_fit(self._source, theirs, self.table, is_foreign=True)
        published = PublishedWeights(self._folder, {key: theirs[key] for key in self.table}, self._unused)
        return _fitted(published, self._donor, self._job, self.table)

    def _as_spelt(self, tables: list[dict[str, Weight]]) -> dict[str, Weight]:
        first = next(iter(self.table))
        held = (table for table in tables[1:] if tensors_named(self._folder, table[first].published))
        return dict(next(held, tables[0]))


def _check_fit(source: ModelSource, theirs: Mapping[str, Weight], ours: Mapping[str, Weight], is_foreign: bool) -> None:
    for key, weight in ours.items():
        if key not in theirs or not (can_fit(theirs[key], ours) if is_foreign else theirs[key].shape == weight.shape):
            raise InputError(f"{source} has no {weight.name} of {list(weight.shape)}; check model.overrides")


def _fitted(stored: StoredWeights, donor: Donor, job: Job, table: Mapping[str, Weight]) -> StoredWeights:
    return FittedWeights(stored, table, job.architecture.decoder.rotary.adjacent_pairs and not donor.adjacent_pairs)
