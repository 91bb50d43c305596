"""What a path given as data may name, and the largest inputs that are read. Imports no torch."""

import glob
import os
import re
from pathlib import Path

from vlmkit.base.errors import InputError, alternatives

# Each is checked before the thing is allocated.
MAX_RECORD_CHARACTERS = 128 * 2**20  # One line of a JSONL file, or one entry of a JSON array.
MAX_IMAGE_PIXELS = 160_000_000  # Also of a video frame. Pillow's own limit lies just above.
MAX_VIDEO_FRAMES = 2_000_000  # In a file or a list.
MAX_SAMPLED_FRAMES = 4096  # That the model sees of one video.
ENERGON_FOLDER = ".nv-meta"
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_metadataset(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def may_have_splits(path: Path) -> bool:
    return path.is_dir() or is_metadataset(path)


def matching_files(path: Path) -> list[Path]:
    """Return the file itself, or the files that a pattern with `*` matches."""
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it does not raise for a name that is too long.
        return [path]
    names = glob.glob(glob.escape(str(path)).replace("[*]", "*"))  # noqa: PTH207 - the pattern is absolute.
    return sorted(Path(name) for name in names if Path(name).is_file())


def checked_path(given: str, origin: str, beside: Path = Path()) -> Path:
    """Return the absolute path of a file, a pattern or an Energon dataset. `origin` is the key or file naming it."""
    if is_url(given):
        raise InputError(f"{origin}: {given} is a URL, and training fetches nothing; download it and give its path")
    path = (beside / os.path.expanduser(given)).absolute()  # noqa: PTH111 - Path's raises for an unknown user.
    if matching_files(path) or os.path.isdir(path / ENERGON_FOLDER):  # noqa: PTH112
        return path
    if not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{origin}: there is no file {path}; check the path")
    if any(path.glob("*.tar")):
        raise InputError(f"{origin}: the shards in {path} have no index; run `energon prepare` on the folder")
    inside = sorted(file.name for suffix in ("jsonl", "json", "parquet") for file in path.glob(f"*.{suffix}"))
    such_as = f", such as {alternatives(inside[:3])}" if inside else ""
    raise InputError(
        f"{origin}: {path} is a folder but no Energon dataset; give a JSONL, JSON or Parquet file{such_as}, "
        "or several with a * in the name"
    )
