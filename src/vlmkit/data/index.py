"""One checked pass over a user's file, cached: its usable samples as an Energon JSONL, and their lengths."""

import array
import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.jsonl.ijsonl_reader import IJsonlReader
from megatron.energon.flavors.jsonl.jsonl_prepare import JsonlPreparator

from vlmkit.data.cache import cached_folder
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.jsonl import read_jsonl
from vlmkit.data.task_encoder import ChatTaskEncoder
from vlmkit.errors import InputError

_INDEX_FORMAT = 1
_PROBLEMS_SHOWN = 5
_PROGRESS_EVERY = 20_000


@dataclass(frozen=True)
class SampleIndex:
    source: Path
    folder: Path
    lengths: np.ndarray  # [samples], in tokens
    digest: str  # Of the samples' text, image names and lengths; it survives a move of the data folder.
    shortened: int  # Samples that lost trailing turns.
    problems: list[Problem]

    def reader(self) -> IJsonlReader:
        return IJsonlReader(EPath(self.folder / "samples.jsonl"))

    def check(self, on_error: str) -> None:
        if self.problems and (on_error == "fail" or not len(self.lengths)):
            lines = [str(problem) for problem in self.problems[:_PROBLEMS_SHOWN]]
            if len(self.problems) > _PROBLEMS_SHOWN:
                lines.append(f"... {len(self.problems):,} bad samples in all, listed in {self.folder / 'problems.txt'}")
            if len(self.lengths):
                lines.append("Mend the file, or train on the other samples with data.on_error=skip.")
            raise InputError("\n".join(lines))
        if not len(self.lengths):
            raise InputError(f"{self.source} holds no samples; write one JSON object on each line")


def load_index(source: Path, media_root: Path, encoder: ChatTaskEncoder, say: Callable[[str], None]) -> SampleIndex:
    identity = [_INDEX_FORMAT, str(source), _stamp(str(source)), str(media_root), encoder.fingerprint()]
    name = f"index-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]}"
    folder = cached_folder(name, lambda out: _build(source, media_root, encoder, out, say), _is_current)
    summary = json.loads((folder / "summary.json").read_text())
    problems = [Problem(**problem) for problem in summary["problems"]]
    lengths = np.load(folder / "lengths.npy", allow_pickle=False)
    return SampleIndex(source, folder, lengths, summary["digest"], summary["shortened"], problems)


def _stamp(path: str) -> list[int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_current(folder: Path) -> bool:
    """Mending a bad sample's image leaves the JSONL as it was, so those images are watched too."""
    watched = json.loads((folder / "summary.json").read_text())["watched"]
    return all(_stamp(path) == stamp for path, stamp in watched.items())


def _build(source: Path, media_root: Path, encoder: ChatTaskEncoder, out: Path, say: Callable[[str], None]) -> None:
    lengths, digest, shortened = array.array("i"), hashlib.sha256(), 0
    problems: list[Problem] = []
    watched: dict[str, list[int] | None] = {}
    with (out / "samples.jsonl").open("wb") as records:
        for count, sample in enumerate(read_jsonl(source, media_root), start=1):
            if count % _PROGRESS_EVERY == 0:
                say(f"Indexing {source}, once: {count:,} samples so far")
            if isinstance(sample, Problem):
                problems.append(sample)
                continue
            try:
                fitted, length = encoder.fit(sample)
            except SampleError as error:
                problems.append(sample.problem(error))
                watched |= {path: _stamp(path) for path in sample.images}
                continue
            shortened += len(fitted.turns) < len(sample.turns)
            lengths.append(length)
            records.write(fitted.to_record() + b"\n")
            names = [path.removeprefix(str(media_root)) for path in fitted.images]
            digest.update(json.dumps([fitted.turns, names, length]).encode())
    if lengths:
        JsonlPreparator.prepare_dataset(out / "samples.jsonl")
    np.save(out / "lengths.npy", np.array(lengths, dtype=np.int32))
    (out / "problems.txt").write_text("".join(f"{problem}\n" for problem in problems), errors="backslashreplace")
    summary = {"digest": digest.hexdigest(), "shortened": shortened, "watched": watched}
    (out / "summary.json").write_text(json.dumps(summary | {"problems": [dataclasses.asdict(p) for p in problems]}))
