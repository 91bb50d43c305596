"""Ask Slurm about a job. NeMo-Run's own status needs accounting, and takes seconds to import."""

import math
import os
import re
import subprocess
import time
from dataclasses import dataclass

from vlmkit.base.errors import RunError

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
FORGOTTEN = "FORGOTTEN"  # It has left the queue, and there is no accounting to ask.
UNKNOWN = "UNKNOWN"  # Slurm does not answer here.
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE", FORGOTTEN),
)
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Report:
    state: str
    time_left: str | None = None  # Until the time limit.
    reason: str | None = None


@dataclass(frozen=True)
class SlurmJob:
    id: str
    name: str  # Slurm uses ids again, so both must match.
    log: str | None = None

    def report(self) -> Report:
        queue = _run("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T|%L|%r|%j")
        if queue.returncode and "Invalid job id" not in queue.stderr:
            return Report(UNKNOWN)
        for line in queue.stdout.splitlines():
            state, left, reason, name = line.split("|", 3)
            if name == self.name:
                return Report(state, left, None if reason == "None" else reason)
        past = _run(
            "sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={self.id}", "--format=State,JobName"
        )
        states = [line.split("|")[0].split()[0] for line in past.stdout.splitlines() if line.endswith(f"|{self.name}")]
        return Report(states[-1] if states and states[-1] in ENDED else FORGOTTEN)

    def cancel(self) -> None:
        _must("scancel", self.id)

    def requeue(self) -> None:
        _must("scontrol", "requeue", self.id)


def own_job_id() -> str | None:
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:  # One element's plain id is also the whole array's.
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def own_job() -> SlurmJob | None:
    """Return the job that this process runs in."""
    return SlurmJob(number, os.environ.get("SLURM_JOB_NAME", "")) if (number := own_job_id()) else None


def seconds_of(text: str) -> float | None:
    """Read a time as Slurm writes and takes it."""
    if text.upper() in ("INFINITE", "UNLIMITED", "0"):
        return math.inf
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    numbers = [int(number) for number in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    return 86400 * int(parts[1] or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def own_seconds_left() -> float:
    """A container has no `squeue`, and Slurm sets the variable only from version 23.02."""
    if end := os.environ.get("SLURM_JOB_END_TIME"):
        return int(end) - time.time()
    job = own_job()
    return (job and seconds_of(job.report().time_left or "")) or math.inf


def node_megabytes(partition: str | None) -> float:
    """The memory of the largest node of the partition, or of the default one. Infinity where Slurm does not say."""
    only = [f"--partition={partition}"] if partition else []
    lines = _run("sinfo", "--noheader", "--exact", "--format=%P %m", *only).stdout.splitlines()
    rows = [row for line in lines if len(row := line.split()) == 2 and row[1].isdigit()]
    return max((int(size) for name, size in rows if partition or name.endswith("*")), default=math.inf)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # These variables would filter the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, env=env)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _must(*command: str) -> None:
    if (done := _run(*command)).returncode:
        raise RunError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
