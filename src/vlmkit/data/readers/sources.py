"""A source of samples: a file, the files that a pattern matches, or one split of an Energon dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vlmkit.data.conversation import Problem
from vlmkit.data.paths import ENERGON_FOLDER, matching_files
from vlmkit.data.readers.json_files import read_array, read_lines, spans_lines
from vlmkit.data.readers.parquet import count_rows, read_parquet
from vlmkit.data.readers.record import BrokenFile, Record
from vlmkit.data.readers.shards import read_shards, shard_files

_READERS = {"JSONL": read_lines, "JSON array": read_array, "Parquet": read_parquet}
_OTHER_FILES = {
    (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ"): "is compressed; unpack it",
    (b"\xff\xd8\xff", b"\x89PNG"): "is an image; give the file of chats that names it",
    (b"version https://git-lfs",): "is only a Git LFS pointer; run `git lfs pull`",
    (b"ARROW1", b"\xff\xff\xff\xff"): "is an Arrow file; save it as Parquet",
}


@dataclass(frozen=True)
class DataSource:
    path: Path
    split: str | None = None  # Of an Energon dataset.
    media_root: Path | None = None
    weight: float | None = None  # Its share of a blend's samples.
    repeats: float = 1  # Passes in an epoch, where there are no weights.

    def __str__(self) -> str:
        return f"{self.path} ({self.split} split)" if self.split else str(self.path)

    def files(self) -> list[Path]:
        """All that the samples are read from."""
        if self.split:
            return [*shard_files(self.path, self.split), *sorted((self.path / ENERGON_FOLDER).glob("*.yaml"))]
        return matching_files(self.path)

    def container(self) -> str:
        kinds = {"Energon shards"} if self.split else set(map(_container, self.files()))
        return " and ".join(sorted(kind for kind in kinds if isinstance(kind, str))) or "nothing"

    def count(self) -> int:
        """How many records there are, by the cheapest way to tell."""
        if self.container() == "Parquet":
            return sum(map(count_rows, self.files()))
        return sum(1 for _ in self.records())

    def root_for(self, file: str) -> str:
        """Where a file's relative media paths start."""
        return str(self.media_root or (self.path if self.split else file.rpartition("/")[0]))

    def records(self) -> Iterator[Record | Problem]:
        if self.split:
            yield from read_shards(self.path, self.split)
            return
        for file in self.files():
            container = _container(file)
            try:
                yield from [container] if isinstance(container, BrokenFile) else _READERS[container](file)
            except (OSError, UnicodeError) as error:
                yield _unreadable(file, error)


def _container(path: Path) -> str | BrokenFile:
    """By content, since a .json file holds lines as often as an array."""
    try:
        with path.open("rb") as stream:
            head = stream.read(512)
        if head.startswith(b"PAR1"):
            return "Parquet"
        reasons = [reason for starts, reason in _OTHER_FILES.items() if head.startswith(starts)]
        if head[257:262] == b"ustar":
            reasons.append("is a tar shard; run `energon prepare` on its folder, and give that")
        if path.suffix.lower() in (".csv", ".tsv"):
            reasons.append("is a table; save it as JSONL or Parquet")
        return BrokenFile(str(path), 1, reasons[0]) if reasons else "JSON array" if spans_lines(path) else "JSONL"
    except (OSError, UnicodeError) as error:
        return _unreadable(path, error)


def _unreadable(path: Path, error: Exception) -> BrokenFile:
    advice = "save it as UTF-8" if isinstance(error, UnicodeError) else "check the file and its permissions"
    return BrokenFile(str(path), 1, f"cannot be read ({error}); {advice}")
