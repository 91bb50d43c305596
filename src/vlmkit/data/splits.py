"""Which files of a folder, or of a dataset on the hub, hold a split's samples. Imports no torch."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

from vlmkit.base import hub
from vlmkit.base.errors import InputError, alternatives, one_line
from vlmkit.data.paths import MEDIA_SUFFIXES, data_suffix, is_hub_dataset, matching_files, suffix_of
from vlmkit.runs.run import Run

SIDECAR_SUFFIXES = ("txt", "caption", "json")
_DATA_SUFFIXES = ("jsonl", "ndjson", "json", "parquet", "arrow", "feather", "csv", "tsv", "xlsx", "xlsm", "tar")
_SYNONYMS = {"training": "train", "val": "validation", "valid": "validation", "dev": "validation", "testing": "test"}
_SPLIT_WORDS = {*_SYNONYMS, *_SYNONYMS.values(), "eval"}
# What systems and libraries leave in a folder, which holds no samples.
_BY_PRODUCT = re.compile(
    r"(^|/)(\.|__MACOSX/|(Thumbs\.db|desktop\.ini|README[^/]*|LICENSE[^/]*|~\$[^/]*|cache-\w+\.arrow"
    r"|(state|dataset_infos?|dataset_dict|\d+_stats)\.json)$)"
)
_HUB_URL = re.compile(r"hf:/+(?P<name>datasets/[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<inside>.*))?")
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Selection:
    origin: str  # As it was given.
    root: Path
    split: str | None  # None where the dataset has no splits.
    files: tuple[Path, ...]  # Files of samples; or images and videos, with the texts that lie beside them.
    passed_over: tuple[str, ...]  # Files that belong to no split, or are of no kind that is read.

    @property
    def is_media(self) -> bool:
        return any(suffix_of(file.name) in MEDIA_SUFFIXES for file in self.files)


def select(path: Path, split: str | None, subset: str | None, required: bool = False) -> Selection | None:
    """None asks for the only split. A dataset with no splits is all "train". The hub sends only the split's files."""
    origin, url = str(path), _hub_url(str(path)) if is_hub_dataset(path) else None
    if url:
        origin = re.sub("^hf:/+", "hf://", origin)
        with _naming(origin):
            root, names = hub.dataset_files(url["name"], unquote(url["revision"] or hub.MAIN))
    else:
        root, names = path, sorted(_walk(path))
    splits, passed_over = _splits(origin, root, names, subset, url["inside"] if url else None)
    named = list(splits) if len(splits) == 1 else []
    if split:
        named = [name for name in (split, *splits) if name in splits and _usual(name or "train") == _usual(split)]
    if not named and required:
        fault, known = f"no {split} split" if split else "several splits", [name or "train" for name in splits]
        raise InputError(
            f"{origin} has {fault}; set data.split, or for validation data.val_split, to {alternatives(known)}"
        )
    if not named:
        return None
    chosen = splits[named[0]]
    if len(kinds := {data_suffix(name) for name in chosen}) > 1 and not kinds.intersection(MEDIA_SUFFIXES):
        raise InputError(
            f"{origin} holds several kinds of data ({', '.join(sorted(kinds))}), which may be copies; "
            f"give one file or a pattern, such as {origin}/{chosen[0]}"
        )
    if url:
        with _naming(origin):
            hub.snapshot(url["name"], root.name, _download_patterns(chosen, names))
    return Selection(origin, root, named[0], tuple(root / name for name in chosen), tuple(passed_over))


def select_media(pattern: Path) -> Selection | None:
    """Return what a pattern matches, if that is all images and videos."""
    files = matching_files(pattern)
    if files == [pattern] or not (files and all(_is_media(file.name) for file in files)):
        return None
    texts = (
        Path(f"{stem}.{end}") for file in files for stem in (file, file.with_suffix("")) for end in SIDECAR_SUFFIXES
    )
    return Selection(str(pattern), files[0].parent, None, (*files, *filter(Path.is_file, texts)), ())


def pinned(given: str, recorded: Sequence[str] = ()) -> str:
    """Return a hub dataset's URL with its commit. With no revision, it keeps the one among a run's `recorded` URLs."""
    url = _hub_url(given)
    start, end = f"hf://{url['name']}@", f"/{url['inside']}" if url["inside"] else ""
    kept = [each for each in recorded if re.fullmatch(rf"{re.escape(start)}\w+{re.escape(end)}", each)]
    if kept and not url["revision"]:
        return kept[0]
    with _naming(given):
        return start + quote(hub.commit_of(url["name"], unquote(url["revision"] or hub.MAIN))) + end


def held_out_bound(lots: Iterable[int], fraction: float) -> int:
    """Samples whose lot is below this are held out. If chance holds out none, the nearest one is."""
    bound, nearest = int(fraction * 2**32), 2**32
    for lot in lots:
        if lot < bound:
            return bound
        nearest = min(nearest, lot)
    return nearest + 1


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _hub_url(given: str) -> re.Match[str]:
    if not (url := _HUB_URL.fullmatch(given)):
        raise InputError(f"{given} names no dataset on the hub; write hf://datasets/OWNER/NAME")
    return url


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except hub.HubError as error:
        raise hub.HubError(f"{origin} {error}") from None


def _download_patterns(chosen: list[str], names: list[str]) -> list[str]:
    """The files, and the media in their folder or below, which their rows may name."""
    folder = posixpath.join(posixpath.commonpath(map(posixpath.dirname, chosen)), "")
    beside = {*MEDIA_SUFFIXES, *(SIDECAR_SUFFIXES if any(map(_is_media, chosen)) else ())}
    endings = {name.rpartition(".")[2] for name in names if name.startswith(folder) and suffix_of(name) in beside}
    own = [glob.escape(name) for name in chosen if suffix_of(name) not in beside]
    return [*own, *(f"{glob.escape(folder)}*.{ending}" for ending in sorted(endings))]


def _walk(root: Path) -> Iterator[str]:
    """Yield the names of all files below, but for those of runs."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}); check its permissions")

    seen = set()  # Links may lead round in a circle.
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        place, run = os.path.realpath(folder), Run(Path(folder))
        if place in seen or {run.manifest.name, run.config.name} <= set(files):
            subfolders.clear()
            continue
        seen.add(place)
        subfolders[:] = sorted(name for name in subfolders if name[0] != ".")
        prefix = folder[len(str(root)) :].strip("/")
        yield from (posixpath.join(prefix, name) for name in files)


def _usual(split: str) -> str:
    return _SYNONYMS.get(split.lower(), split.lower())


def _is_media(name: str) -> bool:
    return suffix_of(name) in MEDIA_SUFFIXES


def _splits(
    origin: str, root: Path, listed: list[str], subset: str | None, inside: str | None
) -> tuple[dict[str | None, list[str]], list[str]]:
    """Return the files of each split, and those that are passed over."""
    names = [name for name in listed if not _BY_PRODUCT.search(name)]
    splits: dict[str | None, list[str]] = defaultdict(list)
    config = {} if inside else _card_config(origin, root, subset)
    folder = str(config.get("data_dir") or "") or ("" if config else subset)
    if folder and (config or not any(suffix_of(name) in ("xlsx", "xlsm") for name in names)):
        names = _matching(names, [f"{folder}/**"])
    if inside:
        splits[None] = _sample_files(_matching(names, [inside, f"{inside.rstrip('/')}/**"]))
    elif patterns := _card_patterns(config.get("data_files")):
        for split, own in patterns.items():
            splits[split] = _sample_files(_matching(names, [posixpath.join(folder or "", str(each)) for each in own]))
    else:
        files = _sample_files(names)
        for name, found in zip(files, _named_splits(files, folder or "", listed), strict=True):
            splits[found].append(name)
    if not any(splits.values()):
        what = f"the subset {subset} of {origin}" if subset else origin
        has = f"only {some_of(names)}" if names else "nothing"
        raise InputError(f"{what} holds no JSON, table, Parquet, Arrow, tar, image or video file, but {has}")
    if any(_usual(split) == "train" for split in splits if split):
        splits.pop(None, None)
    read = {name for files in splits.values() for name in files}
    passed_over = [] if inside or config else [name for name in names if name not in read and not _is_media(name)]
    return {split: files for split, files in splits.items() if files}, passed_over


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    from fsspec.utils import glob_translate  # As `datasets` reads a card's patterns. It is slow to import.

    matches = re.compile("|".join(glob_translate(posixpath.normpath(each)) for each in patterns)).match
    return list(filter(matches, names))


def _sample_files(names: list[str]) -> list[str]:
    """A table that lists the media comes first, then any files of samples, and then the media themselves."""
    stems = {stem for name in filter(_is_media, names) for stem in (name, posixpath.splitext(name)[0])}
    sidecars = {name for name in names if suffix_of(name) in SIDECAR_SUFFIXES and posixpath.splitext(name)[0] in stems}
    data = [name for name in names if data_suffix(name) in _DATA_SUFFIXES and name not in sidecars]
    metadata = [name for name in data if posixpath.basename(name).lower().startswith("metadata.")]
    return (stems and metadata) or data or [name for name in names if name in sidecars or _is_media(name)]


def _named_splits(files: list[str], folder: str, listed: list[str]) -> Sequence[str | None]:
    """Return the split that each file's name or folder tells."""
    inner = [name.removeprefix(f"{folder}/") for name in files]
    tops = [name.partition("/")[0] for name in inner]
    if posixpath.join(folder, "dataset_dict.json") in listed:
        return tops
    if any(map(_is_media, files)):  # One class among others may be called "train".
        are_splits = all(top.lower() in _SPLIT_WORDS for top in tops)
        return tops if are_splits else [None] * len(files)

    def split_of(name: str) -> str | None:
        if sharded := re.match(r"data/(\w+)-\d{5}-of-\d{5}", name):
            return sharded[1]
        return next((_usual(word) for word in re.split("[-._ 0-9/]+", name.lower()) if word in _SPLIT_WORDS), None)

    return list(map(split_of, inner))


def _card_config(origin: str, root: Path, subset: str | None) -> dict[str, Any]:
    """Return the subset's entry under `configs` in the dataset's card, if it has those."""
    card = root / "README.md"
    try:
        text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
        header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
        content = yaml.safe_load(header[1]) if header else None
        entries = content.get("configs") if isinstance(content, dict) else None
        configs = {str(entry.get("config_name", "default")): entry for entry in entries or ()}
    except (OSError, yaml.YAMLError, AttributeError, TypeError) as error:
        raise InputError(f"{card} cannot be read as a dataset card ({one_line(error)}); mend its header") from None
    defaults = [
        name for name, entry in configs.items() if name == "default" or entry.get("default") or len(configs) < 2
    ]
    name = subset or next(iter(defaults), None)
    if configs and name not in configs:
        fault = f"no subset {subset}" if subset else "several subsets"
        raise InputError(f"{origin} has {fault}; set data.subset to {alternatives(configs)}")
    return configs.get(name or "", {})


def _card_patterns(data_files: Any) -> dict[str, list[Any]]:
    """A card gives a pattern, a list of them, or a list of splits with theirs."""
    patterns: dict[str, list[Any]] = defaultdict(list)
    for entry in data_files if isinstance(data_files, list) else filter(None, [data_files]):
        split, path = (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        patterns[str(split)] += path if isinstance(path, list) else [path]
    return patterns
