"""The reference's log-probabilities of each pair's answers, computed once and kept in the run folder."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.base.process import heartbeat
from vlmkit.data.corpus import Corpus
from vlmkit.data.loader import StepBatch
from vlmkit.data.order import Cursor, Row, RowPlan
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.inputs import training_plan
from vlmkit.engine.ranks import from_all
from vlmkit.engine.starting_weights import BaseWeights
from vlmkit.job.job import Job, Task
from vlmkit.objectives.second_model import about_second_model
from vlmkit.resolve.settle import second_job

_FORMAT = 1
_SECONDS_BETWEEN_SAVES = 30

Reading = Callable[[Engine, StepBatch], list[tuple[int, list[float]]]]  # This rank's share of a step's pairs.


@dataclass(frozen=True, kw_only=True)
class _SomeSamples(RowPlan):
    numbers: np.ndarray  # Those whose `lengths` it has.

    def rows(self, start: Cursor) -> Iterator[tuple[Row, Cursor]]:
        return ((self.numbers[row].tolist(), cursor) for row, cursor in super().rows(start))


def reference_tables(data: ChatData, load: Callable[[], Engine], read: Reading) -> dict[Corpus, np.ndarray]:
    """Return [samples, 2] for each split. It is NaN for a pair that the run never meets, or that does not load."""
    tables, engine, source = {}, None, functools.cache(lambda: _source(data.job))
    for corpus in filter(None, (data.train_corpus, data.val_corpus)):
        path = _path(data, corpus)
        shares: list[Any] = from_all(_stored(path, corpus) if dist.get_rank() == 0 else None)
        table, taken_from = shares[0]
        tables[corpus], needed, has_trained = table, _needed(data, corpus), data.job.run.can_resume
        if has_trained and not np.isnan(table[needed]).any():
            continue
        if taken_from not in ("", source()):
            if has_trained:
                raise InputError(
                    f"the reference's weights have changed since {data.job.run.path} began, and more of its "
                    "log-probabilities are needed; restore them, or choose another run.dir for a new run"
                )
            table[:] = np.nan
        if len(lacking := np.flatnonzero(needed & np.isnan(table[:, 0]))):
            engine, store = engine or load(), functools.partial(_store, path, table, source())
            _fill(table, lacking, data, corpus, functools.partial(read, engine), store)
    return tables


def _source(job: Job) -> str:
    with about_second_model(job):
        return json.dumps(BaseWeights(second_job(job) if job.config.second_model else job).checksums())


def _needed(data: ChatData, corpus: Corpus) -> np.ndarray:
    config, needed = data.job.config, np.full(len(corpus.lengths), corpus is not data.train_corpus)
    steps = training_plan(config, corpus, config.train.epochs).steps(Cursor(), config.train.global_batch)
    for number, (rows, _) in enumerate(itertools.islice(steps, 0 if needed.all() else data.total_steps)):
        needed[[sample for row in rows for sample in row]] = True
        if number % 1000 == 0 and needed.all():
            break
    needed[list(corpus.lost)] = False
    return needed


def _fill(
    table: np.ndarray,
    lacking: np.ndarray,
    data: ChatData,
    corpus: Corpus,
    read: Callable[[StepBatch], list[tuple[int, list[float]]]],
    store: Callable[[], None],
) -> None:
    config, done, saved = data.job.config, 0, time.monotonic()
    data.say(f"Taking the reference's log-probabilities of {len(lacking):,} pairs, once")
    plan = _SomeSamples(
        corpus.lengths[lacking], config.data.seq_length if config.data.pack else None, None, 1, numbers=lacking
    )
    with contextlib.ExitStack() as workers:
        for step in replace(data.loader(corpus, plan), stops=workers):
            heartbeat.beat(config.train.stall_seconds)
            shares = from_all((read(step), step.failures))
            failures = {number: problem for _, own in shares for number, problem in own.items()}
            if failures and config.data.on_error == "fail":
                raise InputError(
                    f"{failures[min(failures)]}\nMend the file, or go on without it with data.on_error=skip."
                )
            for number, sums in (pair for own, _ in shares for pair in own if pair[0] not in failures):
                table[number] = sums
            done += len(step.numbers)
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                saved = time.monotonic()
                data.say(f"reference: {done:,} of {len(lacking):,} pairs")
                store()
    store()


def _path(data: ChatData, corpus: Corpus) -> Path | None:
    """Its name covers all that a run may change between stints and that the values depend on."""
    job, config = data.job, data.job.config
    if job.task == Task.VERIFY or not job.run.manifest.is_file():
        return None
    settings = [config.model.architecture, config.model.pretrained, config.second_model, config.train.seed]
    settings += [corpus.digest, data.encoder.fingerprint(), config.train.precision, config.data.fast_decode]
    name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    return job.run.references / f"{name}.npz"


def _stored(path: Path | None, corpus: Corpus) -> tuple[np.ndarray, str]:
    """Also return the checksums of the weights. A file that is damaged, or of another format, is made again."""
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        if path:
            with np.load(path) as stored:
                if stored["format"] == _FORMAT and stored["log_probs"].shape == (len(corpus.lengths), 2):
                    return stored["log_probs"], str(stored["source"])
    return np.full((len(corpus.lengths), 2), np.nan), ""


def _store(path: Path | None, table: np.ndarray, source: str) -> None:
    if path and dist.get_rank() == 0:
        np.savez(content := io.BytesIO(), format=_FORMAT, log_probs=table, source=source)
        with contextlib.suppress(OSError):  # As when `vlmkit eval` judges a run that it may only read.
            path.parent.mkdir(exist_ok=True)
            write_whole(path, content.getvalue())
