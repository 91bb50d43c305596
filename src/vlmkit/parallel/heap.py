"""Make a CPU rank reuse its activations' memory. glibc would return it, and fault it in again at each step."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = (1 << 31) - 1  # The most that the setting takes.
_LARGEST_REUSED = 256 << 20  # A larger tensor would leave a hole that little else can fill.
_USUAL = (64 << 20, 32 << 20)  # glibc cannot be asked for the two. Its own tuning ends at these.


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    _set_thresholds(_KEPT_BYTES, _LARGEST_REUSED)
    try:
        yield
    finally:
        _set_thresholds(*_USUAL)
        return_freed_memory()


def _set_thresholds(kept: int, largest_reused: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, kept)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_reused)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
