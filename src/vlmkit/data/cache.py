"""Folders that are built once, and shared by ranks and runs. One that is missing or damaged is built again."""

import contextlib
import fcntl
import functools
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import read_json, write_whole

_NAME = re.compile(r"([a-z]+-[0-9a-f]{24}(-\d+)?|demo-digits-\d+)(\.partial)?")  # The folder may hold other things.
_LABEL = "entry.json"
_CHECKED_BYTES = 256 << 20  # The smallest files are read, up to this. Of the rest only the size is checked.


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "vlmkit"  # noqa: PTH111
    return Path(os.environ.get("VLMKIT_CACHE") or default).absolute()


def _spare_root() -> Path:
    return Path(tempfile.gettempdir(), f"vlmkit-cache-{os.getuid()}")


def _is_own(root: Path) -> bool:
    """Anyone can make a folder of that name among the temporary files."""
    return root.is_dir() and root.lstat().st_uid == os.getuid()


def cached_folder(name: str, build: Callable[[Path], object], what: str, say: Callable[[str], None] = print) -> Path:
    """Return the folder, which appears whole and then never changes. One process builds it while the others wait."""
    usual, spare = cache_root() / name, _spare_root() / name
    if _is_sound(usual):
        return usual
    if _is_own(spare.parent) and _is_sound(spare):
        return spare
    try:
        return _built(usual, build, what)
    except OSError as error:
        lack = f"the cache {usual.parent} cannot be written ({error.strerror or error})"
    say(f"Warning: {lack}, so {what} goes in {spare.parent}. VLMKIT_CACHE sets another place.")
    with contextlib.suppress(OSError):
        spare.parent.mkdir(mode=0o700, exist_ok=True)
        if _is_own(spare.parent):
            return _built(spare, build, what)
    raise InputError(f"{lack}, and neither can {spare.parent}; set VLMKIT_CACHE to a folder with room")


def open_growing(folder: Path, what: str) -> None:
    """Make a folder that its users fill themselves, and count it as in use from here on."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    _lock(folder, fcntl.LOCK_SH)
    folder.mkdir(exist_ok=True)
    os.utime(folder)
    if not (folder / _LABEL).exists():
        write_whole(folder / _LABEL, json.dumps({"what": what}))


def final_place(partial: Path) -> Path:
    """Where a folder that is being built is going to be."""
    return partial.with_suffix("")


def _built(folder: Path, build: Callable[[Path], object], what: str) -> Path:
    partial = folder.with_name(f"{folder.name}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if _is_sound(folder):
            return folder
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            partial.mkdir()
            build(partial)
            label = {"what": what, "files": _fingerprints(partial)}
            (partial / _LABEL).write_text(json.dumps(label))
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)  # On a full disk, this gives the room back.
    return folder


def _is_sound(folder: Path) -> bool:
    """From here on the folder counts as in use."""
    with contextlib.suppress(OSError):  # A cache may be read-only.
        _lock(folder, fcntl.LOCK_SH)
        os.utime(folder)
    try:
        return read_json(folder / _LABEL).get("files") == _fingerprints(folder)
    except (RunError, OSError):
        return False


def _sizes(folder: Path) -> list[tuple[int, Path]]:
    sizes = []
    for file in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # A running job may rename or delete features.
            sizes += [(file.stat().st_size, file)] if file.is_file() and file.name != _LABEL else []
    return sorted(sizes)


def _fingerprints(folder: Path) -> dict[str, list[int]]:
    found, total = {}, 0
    for size, file in _sizes(folder):
        total += size
        found[str(file.relative_to(folder))] = [size, zlib.crc32(file.read_bytes()) if total < _CHECKED_BYTES else 0]
    return found


@functools.cache
def _users_file(root: Path) -> int:
    """It stays open, as closing it would give up all of this process's locks."""
    return os.open(root / "users.lock", os.O_RDWR | os.O_CREAT, 0o666)


def _lock(folder: Path, how: int) -> None:
    """Each folder has a byte of one file, so that a blend of many sources opens no more."""
    fcntl.lockf(_users_file(folder.parent), how, 1, zlib.crc32(folder.name.removesuffix(".partial").encode()))


@dataclass(frozen=True)
class Entry:
    folder: Path
    what: str
    bytes: int
    last_used: float

    def remove(self) -> bool:
        """Return False, and leave it, if a job is using it."""
        try:
            _lock(self.folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.folder)
            self.folder.with_suffix(".lock").unlink(missing_ok=True)
            _lock(self.folder, fcntl.LOCK_UN)
        except (BlockingIOError, PermissionError) as error:
            if error.filename:
                raise InputError(f"{error.filename} cannot be changed ({error.strerror}); check who owns it") from None
            return False
        return True


def entries() -> Iterator[Entry]:
    for root in dict.fromkeys([cache_root(), *filter(_is_own, [_spare_root()])]):
        for folder in sorted(each for each in root.glob("*") if _NAME.fullmatch(each.name) and each.is_dir()):
            what = "unfinished, damaged, or from an earlier vlmkit"
            with contextlib.suppress(RunError):
                what = str(read_json(folder / _LABEL).get("what", what))
            with contextlib.suppress(FileNotFoundError):  # It was finished meanwhile.
                yield Entry(folder, what, sum(size for size, _ in _sizes(folder)), folder.stat().st_mtime)
