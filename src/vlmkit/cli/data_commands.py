"""What `vlmkit data` runs. None of it touches the model's weights."""

import dataclasses
import itertools
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from vlmkit.base.errors import InputError
from vlmkit.base.text import Console, counted, shown, table
from vlmkit.config.objectives import Wanted, wanted_by
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import Problem, SampleError, printable
from vlmkit.data.corpus import Corpus, given_splits, is_demo, open_corpus, split_sources
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, cook_record
from vlmkit.data.index import SampleIndex
from vlmkit.data.tools.prepare import sources_to_prepare, write_dataset
from vlmkit.data.tools.show import for_terminal, samples_page, views
from vlmkit.data.workers import in_chunks, map_on_cores
from vlmkit.engine.inputs import data_lines, task_encoder, training_plan
from vlmkit.job.job import Job

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_BAR_WIDTH = 40


def check_data(job: Job, console: Console) -> dict[str, Any]:
    encoder, data = task_encoder(job), job.config.data
    opened = {split: open_corpus(split, encoder, console.say) for split in given_splits(data)}
    corpora = {split: corpus for split, corpus in opened.items() if corpus}
    indexes = {member.index.folder: member.index for corpus in corpora.values() for member in corpus.members}.values()
    problems: list[Problem] = []
    with _bar(console, "Decoding", sum(index.usable_samples for index in indexes), always=False) as bar:
        for index in indexes:
            found = [*index.problems(), *encode_everything(index, encoder, bar.update)]
            problems += sorted(found, key=lambda problem: (problem.file, problem.line))
            if not (found or index.usable_samples):
                problems.append(Problem(index.source.name, 1, "holds no samples; write one on each line"))

    splits = {split: _describe(job, split, corpus) for split, corpus in corpora.items()}
    samples = sum(index.usable_samples + index.bad_samples for index in indexes)
    for problem in problems:
        console.say(str(dataclasses.replace(problem, file=shown(problem.file))))
    lines = []
    for split, corpus in corpora.items():
        lines += data_lines(split, corpus, data) + _description_lines(job, split, corpus, splits[split])
    count = counted(len(problems), "problem") if problems else "no problems"
    if problems:
        console.say("")
    console.say(table([*lines, ("Result", f"{count} in {samples:,} samples")]))
    return {"samples": samples, "problems": [dataclasses.asdict(problem) for problem in problems], "splits": splits}


def _describe(job: Job, split: str, corpus: Corpus) -> dict[str, Any]:
    lengths, config = corpus.lengths, job.config
    description: dict[str, Any] = {
        "samples": len(lengths),
        "tokens": int(lengths.sum()),
        "sources": [
            {"path": index.source.name, "format": index.format, "notes": index.notes}
            for index in (member.index for member in corpus.members)
        ],
    }
    if len(lengths):
        description["lengths"] = {name: round(np.percentile(lengths, share)) for name, share in _PERCENTILES.items()}
    if len(lengths) and split == "train":
        rows, fill = training_plan(config, corpus, epochs=1).fill(config.data.seq_length)
        steps = math.ceil(rows / config.train.global_batch)
        description |= {"rows": rows, "packing_efficiency": fill, "steps_per_epoch": steps}
    return description


def _description_lines(job: Job, split: str, corpus: Corpus, description: dict[str, Any]) -> list[tuple[str, str]]:
    if "lengths" not in description:
        return []
    lines = [("", "lengths: " + ", ".join(f"{name} {length:,}" for name, length in description["lengths"].items()))]
    if split == "train":
        counts = np.bincount(np.ceil(np.log2(corpus.lengths)).astype(int))
        bars = [
            (f"up to {2**power:,}", f"{counts[power]:,}", "#" * math.ceil(_BAR_WIDTH * counts[power] / counts.max()))
            for power in range(np.flatnonzero(counts)[0], len(counts))
        ]
        lines.append(("", table(bars, right={0, 1})))
        data, batch = job.config.data, job.config.train.global_batch
        rows = (
            f"{description['rows']:,} rows of {data.seq_length:,} tokens, {description['packing_efficiency']:.1%} full"
        )
        lines.append(
            ("Packing", rows if data.pack else f"off, so each of the {description['rows']:,} samples is a row")
        )
        lines.append(("Steps", f"{description['steps_per_epoch']:,} per epoch, at train.global_batch={batch}"))
    return lines


def show_data(job: Job, console: Console, count: int, lines: Sequence[int], page: Path | None, colour: bool) -> None:
    data = job.config.data
    sources = split_sources(data, given_splits(data)[0], wanted_by(job.config))
    if page and page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html {page} would replace a file that is no page; choose a name that ends in .html")
    found = list(itertools.islice(views(sources, task_encoder(job), lines), None if lines else count))
    missing = sorted(set(lines) - {view.line if isinstance(view, Problem) else view.sample.line for view in found})
    if missing or not found:
        where = f" at line {', '.join(map(str, missing))}; check --line" if missing else "; check the file"
        raise InputError(f"{sources[0]} holds no sample{where}")
    if page is None:
        console.say(for_terminal(found, colour))
        return
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(samples_page(found), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html {page} cannot be written ({error.strerror}); choose another file") from None
    console.say(f"Wrote {counted(len(found), 'sample')} to {page}")


def prepare_data(data: DataConfig, wanted: Wanted, console: Console, out: Path) -> None:
    if is_demo(data, "train") and not data.val:
        console.say("Writing the demo set of handwritten digits, as data.train is not set")
    total = sum(source.count() for _, source in sources_to_prepare(data))
    with _bar(console, "Writing", total, always=True) as bar:
        written = write_dataset(data, out, bar.update, wanted)
    for problem in written.skipped:
        console.say(f"skipped {problem}")
    if written.unread_keys:
        console.say(printable(f"Keys not read, and so not written: {', '.join(sorted(written.unread_keys))}"))
    counts = " and ".join(f"{count:,} {split}" for split, count in written.samples.items())
    skipped = f", and skipped {len(written.skipped):,}" if written.skipped else ""
    console.say(f"Wrote {counts} samples to {counted(len(written.shards), 'shard')} in {out}{skipped}")
    key = "train" if "train" in written.samples else "val"
    boxes = " data.pixel_boxes=true" if data.pixel_boxes else ""
    console.say(f"Use them with {shlex.quote(f'data.{key}={out}')}{boxes}")


def _bar(console: Console, verb: str, total: int, always: bool) -> "tqdm[Any]":
    """In a file, it is drawn only now and then."""
    return tqdm(
        desc=verb,
        total=total,
        unit=" samples",
        file=console.out,
        ascii=" =",
        leave=always,
        mininterval=0.1 if console.interactive else 15,
        delay=0 if always or console.interactive else 15,
    )


def encode_everything(
    index: SampleIndex, encoder: ChatTaskEncoder, advance: Callable[[int], object]
) -> Iterator[Problem]:
    """An index reads only headers, so encode each sample with media as training would, on all cores."""

    def encode(numbers: list[int]) -> tuple[int, list[Problem]]:
        reader, problems = index.reader(), []
        for sample in (cook_record(reader[number]) for number in numbers):
            try:
                if sample.images or sample.videos:
                    encoder.encode_sample(sample)
            except SampleError as error:
                problems.append(sample.problem(error))
        reader.close()
        return len(numbers), problems

    for count, problems in map_on_cores(encode, in_chunks(range(index.usable_samples), most=128)):
        advance(count)
        yield from problems
