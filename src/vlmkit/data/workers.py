"""Work through a stream of samples on all cores, in order and in bounded memory."""

import itertools
import multiprocessing
import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.hardware import usable_cores

_MOST_WORKERS = 32
_CHUNK_BYTES = 8 * 2**20
_FILES_FOR_EACH, _OTHER_FILES = 6, 32
_LOCKS_FOR_EACH = 8
_job: Callable[[Any], Any]  # In a worker. It comes by fork, so it need not be picklable.


def in_chunks[T](items: Iterable[T], most: int = 512) -> Iterator[list[T]]:
    """Chunks start small, so that a short file of slow samples is shared out too."""
    chunk: list[T] = []
    size = seen = 0
    for item in items:
        chunk.append(item)
        size += getattr(item, "size", 0)
        if len(chunk) >= min(most, 16 + seen // 16) or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size, seen = [], 0, seen + len(chunk)
    if chunk:
        yield chunk


def check_room_for(workers: int) -> None:
    """Without files or locks for its pipes, a worker may hang where no error can be passed on."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(list(Path("/proc/self/fd").iterdir())) + _FILES_FOR_EACH * workers + _OTHER_FILES
    if 0 <= limit < needed:
        raise InputError(
            f"reading the data needs about {needed} open files, and the limit is {limit}; "
            "raise it with `ulimit -n 4096`, or lower data.workers"
        )
    try:
        _ = [multiprocessing.get_context("fork").Lock() for _ in range(_LOCKS_FOR_EACH * (workers + 1))]
    except OSError as error:
        raise InputError(
            f"the processes that read the data need a little shared memory, and /dev/shm has none ({error.strerror}); "
            "clear it, or give the container more with --shm-size=1g"
        ) from None


def map_on_cores[T, R](job: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
    tasks = iter(tasks)
    first = list(itertools.islice(tasks, min(usable_cores(), _MOST_WORKERS)))
    if len(first) < 2:
        yield from map(job, itertools.chain(first, tasks))
        return
    check_room_for(len(first))
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start_worker, (job, os.getpid()))
    running: deque[Future[R]] = deque()
    try:
        for task in itertools.chain(first, tasks):
            running.append(pool.submit(_run, task))
            if len(running) > 2 * len(first):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise RunError("a process that was reading the data died, as it does when memory runs out") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(job: Callable[[Any], Any], parent: int) -> None:
    global _job
    _job = job
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.

    def leave_with_parent() -> None:  # Or a killed run's workers would hold the cache's lock for ever.
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _run(task: Any) -> Any:
    return _job(task)
