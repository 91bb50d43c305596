"""Sources of samples, and those that a path or a blend names. A metadataset is read as data, and runs no code."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import Problem
from vlmkit.data.paths import ENERGON_FOLDER, checked_path, is_metadataset, matching_files, may_have_splits
from vlmkit.data.readers.columns import table_hints
from vlmkit.data.readers.containers.arrow import count_rows
from vlmkit.data.readers.containers.folders import read_media
from vlmkit.data.readers.containers.kinds import container_of, read_file
from vlmkit.data.readers.containers.shards import read_shards, read_yaml, shard_files
from vlmkit.data.readers.record import Record, TableHints
from vlmkit.data.splits import Selection, select, select_media, some_of

_LISTS = {"blend": "weight", "datasets": "weight", "blend_epochized": "repetitions"}
_ENTRY_KEYS = ("path", "split_part", "aux", "subflavors", "shuffle_over_epochs_multiplier")


@dataclass(frozen=True)
class DataSource:
    path: Path
    split: str | None = None  # Of an Energon dataset.
    media_root: Path | None = None
    weight: float | None = None  # Its share of a blend's samples.
    repeats: float = 1  # Passes in an epoch, where there are no weights.
    selection: Selection | None = None  # Of any other folder, a dataset on the hub, or a pattern of media.
    hints: TableHints = field(default_factory=TableHints)

    def __str__(self) -> str:
        split = self.selection.split if self.selection else self.split
        return f"{self.name} ({split} split)" if split else self.name

    @property
    def name(self) -> str:
        return self.selection.origin if self.selection else str(self.path)

    def under(self, data: DataConfig) -> "DataSource":
        """Return it with what the data keys say about reading it."""
        root = Path(data.media_root) if data.media_root else None
        return replace(self, media_root=self.media_root or root, hints=table_hints(data))

    def files(self) -> list[Path]:
        """All that the samples are read from."""
        if self.split:
            return [*shard_files(self.path, self.split), *sorted((self.path / ENERGON_FOLDER).glob("*.yaml"))]
        return list(self.selection.files) if self.selection else matching_files(self.path)

    def container(self) -> str:
        if self.split:
            return "Energon shards"
        kinds = {"a folder of media"} if self._is_media() else set(map(container_of, self.files()))
        named = " and ".join(sorted(kind for kind in kinds if isinstance(kind, str))) or "nothing"
        others = self.selection.passed_over if self.selection else ()
        return f"{named} (files not read: {some_of(others)})" if others else named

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
        elif self.selection and self._is_media():
            yield from read_media(self.selection.files, self.selection.root / (self.selection.split or ""))
        else:
            for file in self.files():
                yield from read_file(file, self.hints)

    def _is_media(self) -> bool:
        return bool(self.selection and self.selection.is_media)


def find_sources(
    path: Path, split: str | None, subset: str | None = None, required: bool = False, parents: tuple[Path, ...] = ()
) -> list[DataSource]:
    """A plain file serves as any split. Anything else that lacks the split gives nothing, unless it is `required`.

    With no `split`, it is a dataset's only one, or Energon's train split.
    """
    if not may_have_splits(path):
        return [DataSource(path, selection=select_media(path))]
    if not (is_metadataset(path) or (path / ENERGON_FOLDER).is_dir()):
        selection = select(path, split, subset, required)
        return [DataSource(path, selection=selection)] if selection else []
    split = split or "train"
    if path.is_dir():
        sources = [DataSource(path, split)] if shard_files(path, split) else []
    else:
        sources = _read_metadataset(path, split, parents)
    if required and not sources:
        raise InputError(f"{path} has no {split} split; add one, or pick another with data.split or data.val_split")
    return sources


def _read_metadataset(path: Path, split: str, parents: tuple[Path, ...]) -> list[DataSource]:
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
    sources = find_sources(checked_path(entry["path"], str(path), path.parent), part, parents=parents)
    if not sources:
        raise InputError(f"{path}: {entry['path']} has no {part} split; name one that it has with `split_part`")
    if aux := entry.get("aux"):
        stores = [str(store) for store in aux.values()] if isinstance(aux, dict) else []
        if len(stores) != 1 or not stores[0].startswith("filesystem://"):
            raise InputError(f"{path}: `aux` must name one folder of media, as in `media: filesystem://./images`")
        root = path.parent / stores[0].removeprefix("filesystem://")
        sources = [replace(source, media_root=root) for source in sources]
    return sources, amount
