"""Open a file as a stream of bytes or of text, whether or not it is compressed."""

import io
import json
import re
from pathlib import Path
from typing import Any, TextIO

from vlmkit.data.conversation import SampleError
from vlmkit.data.paths import MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"P*M\x18": "zstd"}
_NOT_DECODED = re.compile("[\udc80-\udcff]")
_SMALL_ARCHIVE = 16 * 2**20  # Bytes.


class UnpackingError(Exception):
    """Why the rest of an archive cannot be read, and the way out."""


def codec_of(path: Path) -> str | None:
    with path.open("rb") as stream:
        head = stream.read(8)
    return next((codec for start, codec in _CODECS.items() if head.startswith(start)), None)


def check_unpacked_size(unpacked: int, packed: int) -> None:
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * packed):
        raise UnpackingError(
            f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB and {MAX_UNPACKED_RATIO} times its "
            "size; if it is sound, unpack it, or save it as plain CSV or JSONL"
        )


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path, codec: str) -> None:
        import pyarrow  # Starts threads of its own, so only where it is needed.

        self._packed, self._count = path.stat().st_size, 0
        self._stream = pyarrow.CompressedInputStream(path.open("rb"), codec)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except OSError as error:
            raise UnpackingError(f"is damaged or cut short ({error}); copy it again, or unpack it") from None
        self._count += count
        check_unpacked_size(self._count, self._packed)
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


def open_bytes(path: Path) -> io.BufferedReader:
    codec = codec_of(path)
    return io.BufferedReader(_Unpacked(path, codec), 2**16) if codec else path.open("rb")


def try_unpacking(path: Path) -> None:
    """Unpacking alone is fast, so a small archive meets its limit before any time goes into its content."""
    if path.stat().st_size < _SMALL_ARCHIVE and codec_of(path):
        with open_bytes(path) as stream:
            while stream.read(2**20):
                pass


def open_text(path: Path) -> TextIO:
    stream = open_bytes(path)
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape")


def check_decoded(text: str) -> None:
    if not text.isascii() and _NOT_DECODED.search(text):
        raise SampleError('holds bytes that are not UTF-8; save the file as UTF-8, which Excel calls "CSV UTF-8"')


def decoded(content: bytes, name: str) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise SampleError(f"its {name} is not UTF-8; write it again") from None
