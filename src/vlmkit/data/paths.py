"""What a path given as data may name, and the largest inputs that are read. Imports no torch."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from vlmkit.base.errors import InputError

# Each is checked before the thing is allocated.
MAX_RECORD_CHARACTERS = 128 * 2**20  # One line of a JSONL file, or one entry of a JSON array.
MAX_ROW_CHARACTERS = 32 * 2**20  # In a CSV or TSV file.
MAX_CELL_CHARACTERS = 16 * 2**20
MAX_ROW_SEPARATORS = 2**20
MAX_SAMPLE_BYTES = 2**30  # A Parquet or Arrow row, or a sample of a tar, with its media.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 512 * 2**20, 200  # An archive may pass one of these, but not both.
MAX_IMAGE_PIXELS = 160_000_000  # Also of a video frame. Pillow's own limit lies just above.
MAX_VIDEO_FRAMES = 2_000_000  # In a file or a list.
MAX_SAMPLED_FRAMES = 4096  # That the model sees of one video.
ENERGON_FOLDER = ".nv-meta"

IMAGE_SUFFIXES = (
    "jpg",
    "jpeg",
    "jfif",
    "png",
    "webp",
    "bmp",
    "gif",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "avif",
    "heic",
    "heif",
)
VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "flv", "ogv", "wmv")
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_hub_dataset(path: Path | str) -> bool:
    return str(path).startswith("hf:/")  # A Path keeps one of the slashes.


def is_metadataset(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not is_hub_dataset(path)


def may_have_splits(path: Path) -> bool:
    return is_hub_dataset(path) or os.path.isdir(path) or is_metadataset(path)  # noqa: PTH112 - for long names too.


def suffix_of(name: str) -> str:
    """In lower case, without its dot."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def data_suffix(name: str) -> str:
    """The suffix before any that compression added."""
    return suffix_of(re.sub(r"\.(gz|gzip|zst|zstd)$", "", name.lower().replace(".tgz", ".tar")))


def natural_order(name: str) -> list[Any]:
    """A key by which 2.jpg comes before 10.jpg."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split("([0-9]+)", name))]


def matching_files(path: Path) -> list[Path]:
    """Return the file itself, or the files that a pattern matches. Brackets are a pattern only as a last resort."""
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it does not raise for a name that is too long.
        return [path]
    pattern = str(path)
    for each in (glob.escape(pattern).replace("[*]", "*"), pattern):
        if names := list(filter(os.path.isfile, glob.glob(each, recursive=True))):  # noqa: PTH207 - it is absolute.
            return sorted(map(Path, names))
    if re.search(r"\{\d+\.\.\d+\}", path.name) and all(map(os.path.isfile, _numbered(path))):
        return list(_numbered(path))
    return []


def _numbered(path: Path) -> "map[Path]":
    """WebDataset's way to name shards, as in train-{000..127}.tar."""
    return map(path.with_name, braceexpand(path.name, escape=False))


def checked_path(given: str, origin: str, beside: Path = Path()) -> Path:
    """Return the absolute path of a file, a pattern or a folder. `origin` is the key or file naming it."""
    if is_url(given):
        raise InputError(f"{origin}: {given} is a URL, and training fetches nothing; download it and give its path")
    path = (beside / os.path.expanduser(given)).absolute()  # noqa: PTH111 - Path's raises for an unknown user.
    if not (os.path.isdir(path) or matching_files(path)):  # noqa: PTH112
        raise InputError(f"{origin}: there is no file {path}; check the path")
    return path
