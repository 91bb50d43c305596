"""Write any source as an Energon dataset: tar shards in which each sample's media lie beside its JSON."""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from megatron.energon import BaseWebdatasetFactory
from webdataset import ShardWriter

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import CHATS, Wanted
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import VIDEO, Conversation, Media, Problem, SampleError, Turn, TurnPart, supervised_turns
from vlmkit.data.corpus import given_splits, nothing_to_train_on, split_sources, too_many_skipped
from vlmkit.data.index import content_hash, lot_of
from vlmkit.data.media.boxes import write_boxes
from vlmkit.data.media.images import media_name, open_media, upright_size
from vlmkit.data.media.video import Sampling, sampled
from vlmkit.data.paths import ENERGON_FOLDER, MEDIA_SUFFIXES, suffix_of
from vlmkit.data.readers.containers.shards import FORMAT_KEY, SHARD_FORMAT
from vlmkit.data.readers.for_scorers import SCORING_KEY
from vlmkit.data.readers.formats import PROMPT_KEY, parse
from vlmkit.data.readers.record import BrokenFile, Record
from vlmkit.data.readers.sources import DataSource
from vlmkit.data.splits import held_out_bound
from vlmkit.data.workers import in_chunks, map_on_cores

_SHARD_SAMPLES, _SHARD_BYTES = 10_000, 2**30
_LIKE_A_MARK = re.compile(r"<\|?(image|img|video)")


@dataclass
class Written:
    samples: Counter[str] = field(default_factory=Counter)  # By split.
    shards: list[str] = field(default_factory=list)
    skipped: list[Problem] = field(default_factory=list)
    unread_keys: set[str] = field(default_factory=set)


def sources_to_prepare(data: DataConfig) -> list[tuple[str, DataSource]]:
    if data.val_fraction and data.val_by == "image":
        raise InputError("data.val_by=image has to see all samples first; prepare them whole, and hold out in training")
    splits = ["train"] if data.val_fraction else given_splits(data)
    sources = [(split, source) for split in splits for source in split_sources(data, split)]
    if any(source.weight not in (None, 1) or source.repeats != 1 for split, source in sources if split == "train"):
        raise InputError("shards cannot hold a blend's weights; prepare each source alone, and blend the folders")
    return sources


def write_dataset(data: DataConfig, out: Path, advance: Callable[[int], object], wanted: Wanted = CHATS) -> Written:
    """The folder appears whole or not at all."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"--out {out} is not an empty folder; choose another, or remove it")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out if out.exists() else out.parent) as scratch:
            (folder := Path(scratch) / "dataset").mkdir()
            written = _write_shards(data, wanted, folder, advance)
            _write_metadata(folder, written)
            out.mkdir(exist_ok=True)
            for entry in sorted(folder.iterdir(), reverse=True):  # Last the metadata, which makes it a dataset.
                shutil.move(entry, out)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written ({error.strerror}); choose another") from None
    return written


def _write_shards(data: DataConfig, wanted: Wanted, folder: Path, advance: Callable[[int], object]) -> Written:
    written, sources = Written(), sources_to_prepare(data)
    ahead = (each for _, source in sources for each in _checked_samples(source, data, wanted, lambda count: None))
    lots = (lot for sample, lot, _ in ahead if isinstance(sample, Conversation))
    bound = held_out_bound(lots, data.val_fraction) if data.val_fraction else 0
    ahead.close()  # It has read only up to the first sample that is held out.
    with contextlib.ExitStack() as stack:

        @functools.cache
        def writer(split: str) -> ShardWriter:
            pattern = f"{str(folder.absolute()).replace('%', '%%')}/{split}-%06d.tar"
            return stack.enter_context(ShardWriter(pattern, _SHARD_SAMPLES, _SHARD_BYTES, verbose=0, mtime=0))

        for split, source in sources:
            for sample, lot, unread_keys in _checked_samples(source, data, wanted, advance):
                if isinstance(sample, Conversation):
                    try:
                        files, side = _as_files(sample, data.prompt), "val" if lot < bound else split
                        writer(side).write({"__key__": f"{side}-{written.samples[side]:09}", **files})
                        written.samples[side] += 1
                        written.unread_keys.update(unread_keys)
                        continue
                    except SampleError as error:
                        sample = sample.problem(error)
                if data.on_error == "fail" or isinstance(sample, BrokenFile):
                    raise InputError(
                        f"{sample}\n`vlmkit data check` lists all; data.on_error=skip leaves bad samples out."
                    )
                written.skipped.append(sample)
    written.shards = sorted(shard.name for shard in folder.glob("*.tar"))
    share = len(written.skipped) / max(1, len(written.skipped) + written.samples.total())
    if share > data.max_skipped:
        raise InputError(f"{written.skipped[0]}\n{too_many_skipped(share, data)}")
    if not written.samples:
        raise InputError("there are no samples to write; give a file that has some as data.train")
    if data.val_fraction and not written.samples["train"]:
        raise nothing_to_train_on(data.val_fraction)
    return written


_Checked = tuple[Conversation | Problem, int, list[str]]  # With its lot, and its unread keys.


def _checked_samples(
    source: DataSource, data: DataConfig, wanted: Wanted, advance: Callable[[int], object]
) -> Iterator[_Checked]:
    """Make the checks that need no model."""

    def checked(record: Record | Problem) -> _Checked | None:
        if isinstance(record, Problem):
            return record, 0, []
        try:
            if (parsed := parse(record, root := source.root_for(record.file), data, wanted)) is None:
                return None
            supervised_turns(sample := parsed.sample)
            write_boxes(sample.turns, [upright_size(image) for image in sample.images], data.pixel_boxes)
            for video in sample.videos:
                sampled(video, Sampling(fps=1, min_frames=2, max_frames=2))
        except SampleError as error:
            return record.problem(error), 0, []
        return sample, lot_of(content_hash(sample, root)), parsed.unread_keys

    for results in map_on_cores(lambda chunk: list(map(checked, chunk)), in_chunks(source.records(), most=128)):
        yield from filter(None, results)
        advance(len(results))


def _as_files(sample: Conversation, prompt: str | None) -> dict[str, bytes]:
    """By their suffix in a shard."""
    files: dict[str, bytes] = {}

    def part_name(media: Media) -> str:
        suffix = suffix_of(f".{media_name(media)}")
        name = f"{len(files)}.{suffix if suffix in MEDIA_SUFFIXES else 'bin'}"
        with open_media(media, "file") as stream:
            files[name] = stream.read()
        return name

    row = _as_row(sample.with_media(part_name)) | ({PROMPT_KEY: prompt} if prompt else {})
    if sample.references or sample.columns:
        row[SCORING_KEY] = json.dumps({"references": sample.references, "columns": sample.columns})
    return files | {"json": json.dumps(row, ensure_ascii=False).encode()}


def _as_row(sample: Conversation) -> dict[str, Any]:
    """As `messages` with content parts, so that shards are read by the same code as any file."""
    images, videos = iter(sample.images), iter(sample.videos)

    def typed(part: TurnPart) -> Any:
        if isinstance(part, str):
            return {"type": "text", "text": part} | ({"literal": True} if _LIKE_A_MARK.search(part) else {})
        if part == VIDEO:
            video = next(videos)
            return {"type": "video", "video": video["source"], "fps": video["fps"], **video.get("settings", {})}
        return part or {"type": "image", "image": next(images)}

    def message(turn: Turn) -> dict[str, Any]:
        optional = {"tool_calls": turn.get("calls"), "loss": turn.get("loss")}
        said = {"role": turn["role"], "content": [typed(part) for part in turn["parts"]] or ""}
        return said | {key: value for key, value in optional.items() if value is not None}

    row = {"messages": [message(turn) for turn in sample.turns if "open" not in turn]}
    if sample.rejected:
        end, messages = supervised_turns(sample)[0], row["messages"]
        row = {"messages": messages[:end], "chosen": messages[end:], "rejected": list(map(message, sample.rejected))}
    return row | ({"tools": sample.tools} if sample.tools else {})


def _write_metadata(folder: Path, written: Written) -> None:
    BaseWebdatasetFactory.prepare_dataset(
        folder,
        written.shards,
        split_parts_patterns=[(split, f"{split}-.*") for split in written.samples],
        workers=min(len(written.shards), os.cpu_count() or 1),
    )
    kind = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset", "subflavors": {FORMAT_KEY: SHARD_FORMAT}}
    (folder / ENERGON_FOLDER / "dataset.yaml").write_text(yaml.safe_dump(kind, sort_keys=False))
