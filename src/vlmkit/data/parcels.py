"""Results of worker processes, made ahead of their use. Each crosses over in one buffer, with one open file.

torch would take a file in /dev/shm for each tensor, and hangs where it runs out of either.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from vlmkit.base.errors import RunError

_ALIGNMENT = 64


def made_ahead[T, R](
    job: Callable[[T], R], tasks: Iterator[T], workers: int, pinned: bool, stops: ExitStack
) -> Iterator[R]:
    """Yield `job(task)` in order. The workers start now, are each one result ahead, and end with `stops`."""
    loader = DataLoader(
        _Jobs(job, pinned),
        batch_size=None,
        sampler=tasks,
        collate_fn=lambda parcel: parcel,
        num_workers=workers,
        prefetch_factor=1,
        multiprocessing_context="fork",
        pin_memory=pinned,  # For its thread, which then opens the parcels.
        generator=torch.Generator(),  # Or it would draw from the global one.
    )
    results: Any = iter(loader)
    stops.callback(results._shutdown_workers)  # torch leaves that to the collector, and the exit would wait for them.
    return map(_Opened.result, results)


@dataclass
class _Jobs[T](Dataset[object]):
    job: Callable[[T], object]
    pinned: bool

    def __getitem__(self, task: Any) -> object:
        try:
            return _Parcel(self.job(task), self.pinned)
        except RunError as error:  # torch would put a traceback in its message.
            return _Opened(error)


class _Parcel(pickle.Pickler):
    """Packed while the worker can still report a failure. The other process gets it as an `_Opened`."""

    def __init__(self, content: object, pinned: bool) -> None:
        super().__init__(stream := io.BytesIO())
        self._places: dict[int, tuple[torch.Tensor, int]] = {}  # By the tensor's id.
        with os.fdopen(os.memfd_create("vlmkit"), "wb") as self._file:
            self.dump(content)
            self._file.flush()
            self._label = stream.getvalue(), DupFd(self._file.fileno()), self._file.tell(), pinned
        self._places.clear()
        self.clear_memo()

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = value, self._file.tell()
            if value.numel():
                self._file.write(value.contiguous().view(-1).view(torch.uint8).numpy().data)
                self._file.write(bytes(-value.nbytes % _ALIGNMENT))
        return self._places[id(value)][1], value.nbytes, value.dtype, tuple(value.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, self._label


def _open(pickled: bytes, descriptor: Any, size: int, pinned: bool) -> "_Opened":
    buffer = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
    with os.fdopen(descriptor.detach(), "rb") as file:
        file.seek(0)
        file.readinto(buffer.numpy().data)
    return _Opened(_Unpacker(pickled, buffer).load())


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, buffer: torch.Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._buffer = buffer

    def persistent_load(self, place: Any) -> torch.Tensor:
        start, size, dtype, shape = place
        return self._buffer[start : start + size].view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)


class _Opened:
    def __init__(self, content: Any) -> None:
        self._content = content

    def result(self) -> Any:
        if isinstance(self._content, RunError):
            raise self._content
        return self._content
