"""One checked pass over a source, cached: its usable samples as an Energon JSONL, and their lengths."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from megatron.energon import TaskEncoder
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.jsonl.ijsonl_reader import IJsonlReader
from megatron.energon.flavors.jsonl.jsonl_prepare import JsonlPreparator

from vlmkit.data.cache import cache_root, cached_folder, final_place
from vlmkit.data.conversation import Conversation, Extract, Media, Problem, SampleError
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.fingerprints import fingerprints
from vlmkit.data.readers.formats import parse, reading_keys
from vlmkit.data.readers.record import BrokenFile, Record
from vlmkit.data.readers.sources import DataSource
from vlmkit.data.workers import in_chunks, map_on_cores

_SECONDS_BETWEEN_LINES = 10
_UNREAD_KEYS_KEPT = 200


@dataclass(frozen=True)
class SampleIndex:
    source: DataSource
    folder: Path
    digest: str  # Of the samples' text, media names and lengths; it survives a move of the data folder.
    format: str
    notes: dict[str, int]  # What was done to samples, and to how many.
    unread_keys: list[str]
    columns: list[str]  # The samples' own keys.
    usable_samples: int
    bad_samples: int
    media_folders: list[str]  # Between them they hold all the media files.
    broken: str | None  # Why the rest of a file could not be read.

    def lengths(self) -> np.ndarray:
        return np.fromfile(self.folder / "lengths.bin", "<i4")

    def image_tokens(self) -> np.ndarray:
        """Return [samples, 2]: the sum of a sample's images' tokens, and of their squares."""
        return np.fromfile(self.folder / "image_tokens.bin", "<f4").reshape(-1, 2)

    def keys(self) -> np.ndarray:
        """Return the start of each sample's `content_hash`."""
        return np.fromfile(self.folder / "keys.bin", "<u8")

    def questions(self) -> np.ndarray:
        """Return the fingerprint of each sample's last question, with its media."""
        return np.fromfile(self.folder / "questions.bin", "<u8")

    def media(self) -> np.ndarray:
        """Return [places, 2]: a sample's number, and a fingerprint of its media. Each sample has at least one."""
        return np.fromfile(self.folder / "fingerprints.bin", "<u8").reshape(-1, 2)

    def lots(self) -> np.ndarray:
        return self.keys().astype(np.uint32)  # As `lot_of` gives them.

    def reader(self) -> IJsonlReader:
        return IJsonlReader(EPath(self.folder / "samples.jsonl"), index_cache_size=1)

    def problems(self) -> Iterator[Problem]:
        return (Problem(**entry["problem"]) for entry in _problem_entries(self.folder))

    @property
    def problem_list(self) -> Path:
        return self.folder / "problems.txt"


def load_index(source: DataSource, encoder: ChatTaskEncoder, say: Callable[[str], None]) -> SampleIndex:
    data = encoder.data
    identity = [
        [code_digests(encoder), str(cache_root()), encoder.fingerprint()],
        [str(source), str(source.media_root), *reading_keys(data), *dataclasses.astuple(encoder.wanted)],
        [[str(file), _stamp(str(file))] for file in source.files()],
    ]
    stem = f"index-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]}"
    built: list[Path] = []

    def build(folder: Path) -> None:
        built.append(folder)
        _build(source, encoder, folder, say)

    for generation in itertools.count():  # A running job may be reading an outdated one, so that is left as it is.
        folder = cached_folder(f"{stem}-{generation}", build, f"the index of {source}", say)
        if _is_current(folder) or built:
            break
    return SampleIndex(source, folder, **json.loads((folder / "summary.json").read_text()))


def content_hash(sample: Conversation, media_root: str) -> bytes:
    """It depends on neither the sample's place in its file, nor the folder's place, nor the model."""

    def name(media: Any) -> Any:
        if isinstance(media, dict):
            return [Path(media["shard"]).name, media["sample"], media["part"]]
        return hashlib.sha256(media).hexdigest() if isinstance(media, bytes) else media.removeprefix(media_root)

    content = [sample.turns, sample.tools, list(map(name, sample.media())), *sample.rejected]
    return hashlib.sha256(json.dumps(content).encode()).digest()


def lot_of(content: bytes) -> int:
    """A number below 2**32 that decides whether a sample is held out."""
    return int.from_bytes(content[:4], "little")


def code_digests(encoder: ChatTaskEncoder, *others: object) -> list[str]:
    """An upgrade, or an edit to a registered family, can change how a sample is read or counted."""
    parts = [*filter(None, (encoder, encoder.video, encoder.architecture)), *others]
    classes = {each for part in parts for each in type(part).__mro__} - set(TaskEncoder.__mro__)
    packages = {each.__module__.split(".")[0] for each in classes} - {"torch", "megatron"}  # Too large to read.
    return [transformers.__version__, *sorted(map(_package_digest, packages))]


@functools.cache
def _package_digest(name: str) -> str:
    """Code with no file, such as a notebook's, cannot be known again in another process."""
    module = sys.modules.get(name)
    files = [file for folder in getattr(module, "__path__", []) for file in sorted(Path(folder).rglob("*.py"))]
    files = [file for file in files or [Path(getattr(module, "__file__", None) or "")] if file.is_file()]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() if files else uuid.uuid4().hex


def _stamp(path: str) -> list[int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _problem_entries(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / "problems.jsonl").open() as lines:
        yield from map(json.loads, lines)


def _is_current(folder: Path) -> bool:
    """Mending a bad sample's image leaves the source as it was, so those images are watched too."""
    return all(_stamp(path) == stamp for entry in _problem_entries(folder) for path, stamp in entry["watched"].items())


@dataclass
class _Piece:
    """What a worker makes of one chunk."""

    records: list[bytes] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    image_tokens: list[tuple[int, int]] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    fingerprints: list[tuple[int, list[int]]] = field(default_factory=list)
    columns: set[str] = field(default_factory=set)
    problems: list[tuple[Problem, dict[str, Any]]] = field(default_factory=list)
    formats: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    unread_keys: set[str] = field(default_factory=set)
    media_folders: set[str] = field(default_factory=set)


def _index_chunk(
    chunk: list[Record | Problem], source: DataSource, encoder: ChatTaskEncoder, media: Path, final: Path
) -> _Piece:
    """Embedded media go to a file, since a Parquet row cannot be reached without reading all those before it."""
    piece = _Piece()

    def extracted(entry: Media) -> Media:
        if not isinstance(entry, bytes):
            return entry
        with media.open("ab") as stream:
            return Extract(file=str(final / media.name), start=stream.tell(), size=stream.write(entry))

    for record in chunk:
        if isinstance(record, Problem):
            piece.problems.append((record, {}))
            continue
        parsed, root = None, source.root_for(record.file)
        try:
            if (parsed := parse(record, root, encoder.data, encoder.wanted)) is None:
                continue
            fitted, length = encoder.fit(parsed.sample)
            piece.fingerprints.append(fingerprints(fitted))
        except SampleError as error:
            paths = [path for path in parsed.sample.media() if isinstance(path, str)] if parsed else []
            piece.problems.append((record.problem(error), {path: _stamp(path) for path in paths}))
            continue
        if any(isinstance(entry, bytes) for entry in fitted.media()):
            fitted = fitted.with_media(extracted)
        piece.records.append(fitted.to_record() + b"\n")
        piece.lengths.append(length)
        piece.image_tokens.append((sum(fitted.image_tokens), sum(each**2 for each in fitted.image_tokens)))
        piece.hashes.append(content_hash(parsed.sample, root))
        piece.formats[parsed.format] += 1
        piece.notes.update(fitted.notes)
        piece.columns.update(fitted.columns)
        piece.unread_keys.update(parsed.unread_keys)
        piece.media_folders.update(path.rpartition("/")[0] for path in fitted.media() if isinstance(path, str))
    return piece


def _few_folders(folders: set[str]) -> set[str]:
    """Those whose first two names are the same give way to the folder that they share."""
    groups = itertools.groupby(sorted(map(os.path.normpath, folders)), lambda folder: folder.split("/")[:3])
    return {os.path.commonpath(list(group)) for _, group in groups}


def _build(source: DataSource, encoder: ChatTaskEncoder, out: Path, say: Callable[[str], None]) -> None:
    def index_chunk(task: tuple[int, list[Record | Problem]]) -> _Piece:
        return _index_chunk(task[1], source, encoder, out / f"media-{task[0]}.bin", final_place(out))

    total, content, sizes = _Piece(), hashlib.sha256(), hashlib.sha256()
    broken: str | None = None
    bad_samples, last_line = 0, time.monotonic()
    with (
        (out / "samples.jsonl").open("wb") as records,
        (out / "lengths.bin").open("wb") as lengths,
        (out / "image_tokens.bin").open("wb") as image_tokens,
        (out / "keys.bin").open("wb") as keys,
        (out / "questions.bin").open("wb") as questions,
        (out / "fingerprints.bin").open("wb") as media,
        (out / "problems.jsonl").open("w") as problems,
        (out / "problems.txt").open("w", encoding="utf-8") as problem_list,
    ):
        for piece in map_on_cores(index_chunk, enumerate(in_chunks(source.records()))):
            records.writelines(piece.records)
            lengths.write(packed := np.array(piece.lengths, "<i4").tobytes())
            image_tokens.write(np.array(piece.image_tokens, "<f4").tobytes())
            keys.write(b"".join(each[:8] for each in piece.hashes))
            questions.write(np.array([question for question, _ in piece.fingerprints], "<u8").tobytes())
            numbered = enumerate(piece.fingerprints, total.formats.total())
            media.write(np.array([(number, each) for number, (_, own) in numbered for each in own], "<u8").tobytes())
            content.update(b"".join(piece.hashes))
            sizes.update(packed)
            for problem, watched in piece.problems:
                problems.write(json.dumps({"problem": dataclasses.asdict(problem), "watched": watched}) + "\n")
                problem_list.write(f"{problem}\n")
                broken = broken or (str(problem) if isinstance(problem, BrokenFile) else None)
            bad_samples += len(piece.problems)
            total.formats += piece.formats
            total.notes += piece.notes
            total.media_folders = _few_folders(total.media_folders | piece.media_folders)
            total.unread_keys = set(sorted(total.unread_keys | piece.unread_keys)[:_UNREAD_KEYS_KEPT])
            total.columns = set(sorted(total.columns | piece.columns)[:_UNREAD_KEYS_KEPT])
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                say(f"Indexing {source}, once: {total.formats.total() + bad_samples:,} samples so far")
    if total.formats:
        JsonlPreparator.prepare_dataset(out / "samples.jsonl")
    formats = ", ".join(name for name, _ in total.formats.most_common())
    summary = {
        "digest": hashlib.sha256(content.digest() + sizes.digest()).hexdigest(),
        "format": f"{source.container()}: {formats}" if formats else source.container(),
        "notes": total.notes,
        "unread_keys": sorted(total.unread_keys),
        "columns": sorted(total.columns),
        "usable_samples": total.formats.total(),
        "bad_samples": bad_samples,
        "media_folders": sorted(total.media_folders),
        "broken": broken,
    }
    (out / "summary.json").write_text(json.dumps(summary))
