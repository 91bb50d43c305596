"""Ask Slurm about a job. NeMo-Run's own status needs accounting, and takes seconds to import."""

import os
import subprocess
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


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # These variables would filter the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, env=env)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _must(*command: str) -> None:
    if (done := _run(*command)).returncode:
        raise RunError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
