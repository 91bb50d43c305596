"""Run or submit each point of a sweep, in a run folder of its own."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from vlmkit.base.errors import RunError
from vlmkit.base.process import STOP_SIGNALS, handling
from vlmkit.base.text import shown
from vlmkit.job.job import Job
from vlmkit.launch import slurm
from vlmkit.launch.start import is_queued, start, submit

_STOPPED = 3


def run_sweep(jobs: Sequence[Job]) -> int:
    """A run that fails does not hold up the rest; one that is stopped ends the sweep. Return the worst status."""
    statuses, waiting = [0], []
    for job in jobs:
        print(f"== {shown(job.run.path)}", flush=True)
        if not is_queued(job):
            statuses.append(_run_apart(job))
            if statuses[-1] == _STOPPED:
                raise KeyboardInterrupt
            continue
        try:
            submitted = submit(job, sys.stdout)
            if job.config.launcher.wait:
                waiting.append((job, submitted))
        except RunError as error:
            statuses.append(error.show())
    for job, submitted in waiting:
        print(f"== {shown(job.run.path)}", flush=True)
        try:
            statuses.append(int("stopped" in slurm.follow(*submitted, sys.stdout)))
        except RunError as error:
            statuses.append(error.show())
    return max(statuses)


def _run_apart(job: Job) -> int:
    """In a process of its own, which gives back its memory and chooses its backend anew."""

    def run() -> None:
        try:
            sys.exit(_STOPPED if "stopped" in start(job, sys.stdout) else 0)
        except RunError as error:
            sys.exit(error.show())
        except KeyboardInterrupt:
            sys.exit(_STOPPED)

    def pass_on(number: int, frame: Any) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid or 0, number)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    with handling(STOP_SIGNALS, pass_on), handling((signal.SIGINT,), signal.SIG_IGN):
        process.join()  # The terminal gives Ctrl-C to both.
    status = process.exitcode or 0
    if status < 0 and -status not in STOP_SIGNALS:
        return RunError(f"{shown(job.run.path)} was ended by signal {-status}").show()
    return _STOPPED if status < 0 else status
