"""The sources that a path or a blend names. An Energon metadataset is read as plain data, and runs no code."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.data.paths import checked_source, is_metadataset, may_have_splits
from vlmkit.data.readers.shards import read_yaml, shard_files
from vlmkit.data.readers.sources import DataSource

_LISTS = {"blend": "weight", "datasets": "weight", "blend_epochized": "repetitions"}
_ENTRY_KEYS = ("path", "split_part", "aux", "subflavors", "shuffle_over_epochs_multiplier")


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
    sources = find_sources(checked_source(entry["path"], str(path), path.parent), part, parents)
    if not sources:
        raise InputError(f"{path}: {entry['path']} has no {part} split; name one that it has with `split_part`")
    if aux := entry.get("aux"):
        stores = [str(store) for store in aux.values()] if isinstance(aux, dict) else []
        if len(stores) != 1 or not stores[0].startswith("filesystem://"):
            raise InputError(f"{path}: `aux` must name one folder of media, as in `media: filesystem://./images`")
        root = path.parent / stores[0].removeprefix("filesystem://")
        sources = [replace(source, media_root=root) for source in sources]
    return sources, amount
