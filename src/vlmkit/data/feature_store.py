"""A frozen tower's outputs on disk: a folder for each tower and its settings, and a file for each image.

A file appears whole, by renaming, and ends in a checksum. One that is missing or damaged is a miss, so any process
may delete any of them at any time.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from vlmkit.data.cache import cache_root, open_growing

FORMAT = 1  # It goes into each folder's name.
_BLOCK = 4096  # The least that a file takes.
_SHAPE, _CHECKSUM = struct.Struct("<2q"), struct.Struct("<I")  # After the values: levels (or 0) and width.


class FeatureStore:
    def __init__(
        self, digest: str, what: str, dtype: torch.dtype, most_bytes: float, say: Callable[[str], None]
    ) -> None:
        """`digest` is of all that decides the features, but for the images themselves."""
        self.folder, self._dtype, self._say = cache_root() / f"features-{digest[:24]}", dtype, say
        self._room = _Room(self.folder.parent, most_bytes)
        self._writer: threading.Thread | None = None
        self._takes_more = True
        with self._giving_up():
            open_growing(self.folder, what)

    def read(self, key: str) -> torch.Tensor | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                content = bytearray(os.fstat(file.fileno()).st_size)
                file.readinto(content)
        except OSError:
            return None
        body = memoryview(content)[: -_CHECKSUM.size]
        if len(body) <= _SHAPE.size or content[len(body) :] != _checksum(key, body):
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        with contextlib.suppress(OSError):  # A cache may be read-only.
            os.utime(path)
        levels, width = _SHAPE.unpack(body[-_SHAPE.size :])
        values = torch.frombuffer(body[: -_SHAPE.size], dtype=self._dtype)
        return values.view(-1, levels, width) if levels else values.view(-1, width)

    def write(self, entries: Mapping[str, torch.Tensor]) -> None:
        """In the background. Each entry is [rows, width] or [rows, levels, width], on any device."""
        self.wait()
        if self._takes_more:
            self._writer = threading.Thread(target=self._write, args=(entries,))
            self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def _write(self, entries: Mapping[str, torch.Tensor]) -> None:
        with self._giving_up():
            for key, rows in entries.items():
                if not (path := self._path(key)).exists():
                    values = rows.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                    shape = _SHAPE.pack(rows.shape[1] if rows.ndim == 3 else 0, rows.shape[-1])
                    self._write_file(path, values, shape, _checksum(key, values, shape))

    def _write_file(self, path: Path, *parts: bytes | memoryview) -> None:
        partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
        try:
            with self._room.new_file(partial, sum(map(len, parts))) as file:
                file.writelines(parts)
            with contextlib.suppress(FileNotFoundError):  # A later run has made room.
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._takes_more = False
            self._say(
                f"Warning: the feature cache in {self.folder.parent} takes no more ({error.strerror or error}), so "
                "the images that it lacks are encoded each time. VLMKIT_CACHE sets another place."
            )


def _checksum(key: str, *parts: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(key.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return _CHECKSUM.pack(checksum)


class _Room:
    """The bound on all towers' files together. Ranks and runs keep their sum in one file, which is also their lock.

    What this process has used is never deleted for it: over shuffled epochs, each file would go before its next turn.
    """

    def __init__(self, root: Path, most_bytes: float) -> None:
        self._root, self._most, self._began = root, most_bytes, time.time()
        self._unused: list[tuple[float, Path]] | None = None  # The oldest last.

    def new_file(self, path: Path, size: int) -> BinaryIO:
        """It has its full size before the lock is given up, so that a count of the files finds it."""
        with os.fdopen(os.open(self._root / "features.size", os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0) as ledger:
            fcntl.lockf(ledger, fcntl.LOCK_EX)
            noted = ledger.read().strip()
            used = int(noted) if noted.isdigit() else self._count()
            try:
                if self._unused is None and used + _on_disk(size) > self._limit(used):
                    used = self._count()  # A kill, or `vlmkit cache clear`, leaves the sum too high.
                # What a run with a larger bound has stored is replaced, and not cut down to this one.
                most = max(limit := self._limit(used), used)
                while used + _on_disk(size) > most or _on_disk(size) > limit:
                    if not self._unused or _on_disk(size) > limit:
                        bound = "train.feature_cache_gb" if limit == self._most else "half of the disk's free room"
                        raise OSError(f"it has reached {bound}, {limit / 1e9:.3g} GB")
                    used -= self._delete(self._unused.pop()[1])
                used += _on_disk(size)
            finally:
                os.pwrite(ledger.fileno(), b"%20d" % max(used, 0), 0)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.truncate(path, size)
        return path.open("r+b")

    def _limit(self, used: int) -> float:
        """Checkpoints may go to the same disk."""
        return min(self._most, (used + shutil.disk_usage(self._root).free) / 2)

    def _count(self) -> int:
        found = []
        for path in self._root.glob("features-*/??/*"):
            with contextlib.suppress(FileNotFoundError):
                found.append((path.stat(), path))
        self._unused = sorted(((status.st_mtime, path) for status, path in found), reverse=True)
        return sum(_on_disk(status.st_size) for status, _ in found)

    def _delete(self, path: Path) -> int:
        """Return the room that this made."""
        with contextlib.suppress(OSError):
            if (status := path.stat()).st_mtime < self._began:
                path.unlink()
                return _on_disk(status.st_size)
        return 0


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK
