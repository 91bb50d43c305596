"""Sources of samples, and those that a path or a blend names. A metadataset is read as data, and runs no code."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.data.conversation import Problem
from vlmkit.data.paths import ENERGON_FOLDER, checked_path, is_metadataset, matching_files, may_have_splits
from vlmkit.data.readers.files import count_rows, read_array, read_lines, read_parquet, spans_lines
from vlmkit.data.readers.record import BrokenFile, Record
from vlmkit.data.readers.shards import read_shards, read_yaml, shard_files

_READERS = {"JSONL": read_lines, "JSON array": read_array, "Parquet": read_parquet}
_OTHER_FILES = {
    (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ"): "is compressed; unpack it",
    (b"\xff\xd8\xff", b"\x89PNG"): "is an image; give the file of chats that names it",
    (b"version https://git-lfs",): "is only a Git LFS pointer; run `git lfs pull`",
    (b"ARROW1", b"\xff\xff\xff\xff"): "is an Arrow file; save it as Parquet",
}
_LISTS = {"blend": "weight", "datasets": "weight", "blend_epochized": "repetitions"}
_ENTRY_KEYS = ("path", "split_part", "aux", "subflavors", "shuffle_over_epochs_multiplier")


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


def find_sources(path: Path, split: str, parents: tuple[Path, ...] = ()) -> list[DataSource]:
    """A plain file serves as any split. A dataset or metadataset that lacks the split gives nothing."""
    if not may_have_splits(path):
        return [DataSource(path)]
    if not is_metadataset(path):
        return [DataSource(path, split)] if shard_files(path, split) else []
    if path.resolve() in parents:
        raise InputError(f"{path} includes itself; remove that entry")
    splits = read_yaml(path).get("splits")
    if not isinstance(splits, dict):
        raise InputError(f"{path} has no `splits:`, so it is no Energon metadataset; a data preset goes in data=FILE")
    return _read_split(path, split, splits[split], (*parents, path.resolve())) if split in splits else []


def blended(groups: Sequence[tuple[list[DataSource], float]], origin: str) -> list[DataSource]:
    """Give each group its share of the weights, which its sources divide by their own."""
    if any(source.repeats != 1 for sources, _ in groups for source in sources):
        raise InputError(f"{origin} puts repetitions inside weights; use one kind throughout")
    total = sum(weight for _, weight in groups)
    return [
        replace(source, weight=weight / total * (source.weight or 1 / len(sources)))
        for sources, weight in groups
        for source in sources
    ]


def _read_split(path: Path, split: str, node: Any, parents: tuple[Path, ...]) -> list[DataSource]:
    kind = next((name for name in _LISTS if isinstance(node, dict) and name in node), None)
    if kind is None:
        return _read_entry(path, split, node, None, parents)[0]
    if len(node) > 1 or not isinstance(node[kind], list) or not node[kind]:
        raise InputError(f"{path}: the {split} split must hold only `{kind}:`, with a list of entries")
    groups = [_read_entry(path, split, entry, _LISTS[kind], parents) for entry in node[kind]]
    if _LISTS[kind] == "weight":
        return blended(groups, str(path))
    if any(source.weight for sources, _ in groups for source in sources):
        raise InputError(f"{path} puts weights inside repetitions; use one kind throughout")
    return [replace(source, repeats=source.repeats * repeats) for sources, repeats in groups for source in sources]


def _read_entry(
    path: Path, split: str, entry: Any, amount_key: str | None, parents: tuple[Path, ...]
) -> tuple[list[DataSource], float]:
    if isinstance(entry, dict) and (unknown := [key for key in entry if key not in (*_ENTRY_KEYS, amount_key)]):
        raise InputError(f"{path}: `{unknown[0]}` is not supported in the {split} split; remove it")
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise InputError(f"{path}: each entry of the {split} split needs a `path`")
    amount = entry.get(amount_key, 1)
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 < amount < math.inf:
        raise InputError(f"{path}: {entry['path']} has `{amount_key}: {amount!r}`; give a number above 0")
    part = str(entry.get("split_part") or split)
    sources = find_sources(checked_path(entry["path"], str(path), path.parent), part, parents)
    if not sources:
        raise InputError(f"{path}: {entry['path']} has no {part} split; name one that it has with `split_part`")
    if aux := entry.get("aux"):
        stores = [str(store) for store in aux.values()] if isinstance(aux, dict) else []
        if len(stores) != 1 or not stores[0].startswith("filesystem://"):
            raise InputError(f"{path}: `aux` must name one folder of media, as in `media: filesystem://./images`")
        root = path.parent / stores[0].removeprefix("filesystem://")
        sources = [replace(source, media_root=root) for source in sources]
    return sources, amount
