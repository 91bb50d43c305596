"""Real ranks, forked from the test process, which has already paid for the imports."""

import contextlib
import multiprocessing
import os
import pickle
import secrets
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest


def free_port():
    """From below the range that the system hands out, where no other rank's connection can take it meanwhile."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(10_000)))
            return probe.getsockname()[1]


def run_ranks(world, function, seconds=300):
    """Call `function()` on each rank with torchrun's variables set, and return the results by rank."""
    port = free_port()
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        ranks = [context.Process(target=_rank, args=(rank, world, port, function, folder)) for rank in range(world)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + seconds
        try:
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                if not wait(running, timeout=max(0, deadline - time.monotonic())):
                    pytest.fail(f"the ranks did not finish in {seconds} seconds")
        finally:
            statuses = [process.exitcode for process in ranks]
            for process in ranks:
                process.kill()
                process.join()
        if any(statuses):
            errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            pytest.fail(errors[0].read_text() if errors else f"exit statuses {statuses}", pytrace=False)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world)]


def run_alone(function):
    """Call `function()` in a process of its own, so that the test process never joins a group."""
    return run_ranks(1, function)[0]


def _rank(rank, world, port, function, folder):
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    status = 0
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function()))
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        status = 1
    sys.stdout.flush()
    os._exit(status)
