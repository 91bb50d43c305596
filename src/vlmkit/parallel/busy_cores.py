"""Keep torch's CPU threads from spinning while other programs want their cores.

Between operations OpenMP's threads spin for milliseconds, which on a quiet machine saves waking them. On a busy one
they spin away their turn, waiting for a thread that has no core. The number of threads has to stay, since it decides
the order of sums, and libgomp reads its settings only once. But it sleeps almost at once whenever it has more threads
than there are cores, so idle threads are a switch.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

_SECONDS = 0.5  # Between looks.
_CROWDED = 0.2  # The cores that others may take from our threads.
_PARALLEL_ENTRIES = 1 << 17  # Enough for torch to start its threads.


@contextlib.contextmanager
def yielding_cores() -> Iterator[None]:
    """It does nothing on one thread, or where the user has said how OpenMP waits."""
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(torch.get_num_threads(), done), daemon=True)
    if torch.get_num_threads() > 1 and not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()


def _watch(threads: int, done: threading.Event) -> None:
    with (
        contextlib.ExitStack() as crowded,
        contextlib.suppress(OSError, RuntimeError),
    ):  # Without /proc, or out of threads.
        cores, is_crowded = os.sched_getaffinity(0), False
        for taken in _cores_taken(cores, done):
            was_crowded, is_crowded = is_crowded, taken > max(0, len(cores) - threads) + _CROWDED
            if not is_crowded:
                crowded.close()
            elif not was_crowded:
                for _ in range(max(1, (len(cores) - 1) // (threads - 1))):
                    crowded.enter_context(_idle_team())


def _cores_taken(cores: set[int], done: threading.Event) -> Iterator[float]:
    """Yield how many of the cores other processes have lately kept busy."""
    then, before = time.monotonic(), _seconds_of_others(cores)
    while not done.wait(_SECONDS):
        now, after = time.monotonic(), _seconds_of_others(cores)
        if now - then < 1.5 * _SECONDS:  # Or this process was stopped meanwhile.
            yield (after - before) / (now - then)
        then, before = now, after


def _seconds_of_others(cores: set[int]) -> float:
    names, lines = {f"cpu{core}" for core in cores}, map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(count) for line in lines if line[0] in names for count in line[1:4])  # User, nice and system.
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


@contextlib.contextmanager
def _idle_team() -> Iterator[None]:
    """OpenMP gives each thread that runs an operation a team of its own, until that thread ends."""
    ended = threading.Event()
    leader = threading.Thread(target=lambda: (torch.ones(_PARALLEL_ENTRIES, device="cpu"), ended.wait()), daemon=True)
    leader.start()
    try:
        yield
    finally:
        ended.set()
        leader.join()
