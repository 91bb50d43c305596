"""A run's latest launch: the folder belongs to it, as two jobs never write one, and what became of it."""

import contextlib
import dataclasses
import functools
import json
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import read_json, read_versioned, write_whole
from vlmkit.launch import scheduler
from vlmkit.launch.exchange import Exchange
from vlmkit.launch.output import Follower
from vlmkit.launch.slurm import failure_of
from vlmkit.runs.run import Run

_RECORD_FORMAT = 1
_LOCK_SECONDS = 3  # A job that was just killed may need a moment to go, and `jobs status` tries the locks.
ACTIVE = ("pending", "running")
_STEPS_TIMED = 50
_POLL_SECONDS = 1


@dataclass(frozen=True)
class Launch:
    """The latest launch of a run's training."""

    name: str  # Of its exchange.
    slurm: scheduler.SlurmJob | None = None
    submitted: bool = False  # By us, and not by the user's own script.
    host: str = field(default_factory=socket.gethostname)

    def record(self, run: Run) -> None:
        content = {"format": _RECORD_FORMAT, "run": str(run.path.resolve())} | dataclasses.asdict(self)
        write_whole(run.logs / "job.json", json.dumps(content, indent=2) + "\n")


def latest_launch(run: Run) -> Launch | None:
    if not (path := run.logs / "job.json").exists():
        return None
    record = read_versioned(path, _RECORD_FORMAT)
    original = Path(record.get("run", run.path))
    if not record["slurm"] or (original.exists() and not original.samefile(run.path)):  # The job is not a copy's.
        return Launch(record["name"], host=record["host"])
    return Launch(record["name"], scheduler.SlurmJob(**record["slurm"]), record["submitted"], record["host"])


def _locks(run: Run) -> tuple[Path, Path]:
    """One for whoever starts the ranks, and one for the first rank. Either may outlive the other."""
    return run.logs / "launcher.lock", run.logs / "lock"


def is_locked(run: Run) -> bool:
    try:
        for path in _locks(run):
            with FileLock(path).acquire(timeout=0):
                pass
    except Timeout:
        return True
    except OSError:  # Someone who may only read the run.
        return False
    return False


def _taken(run: Run, by: str = "another job is writing") -> InputError:
    return InputError(f"{by} {run.path}; wait for it, stop it with `vlmkit jobs cancel`, or choose another run.dir")


@contextlib.contextmanager
def _holding(run: Run, path: Path) -> Iterator[None]:
    try:
        lock = FileLock(path).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise _taken(run) from None
    with lock:
        yield


def writing(run: Run) -> contextlib.AbstractContextManager[None]:
    return _holding(run, _locks(run)[1])


def make_logs(run: Run, exchange: Exchange | None = None) -> None:
    is_ours = run.manifest.exists() or (run.logs / "launches").exists()
    if not is_ours and (run.config.exists() or run.metrics.exists()):
        raise InputError(f"run.dir={run.path} holds files that vlmkit did not write and would replace; choose another")
    try:
        (exchange.folder if exchange else run.logs).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"run.dir={run.path} cannot be written ({error.strerror}); choose another") from None


@contextlib.contextmanager
def launching(run: Run) -> Iterator[None]:
    """Refuse a run folder that a job is writing, or that one in Slurm's queue is going to."""
    make_logs(run)
    with _holding(run, _locks(run)[0]):
        with writing(run):
            launch = latest_launch(run)
        if launch and launch.slurm and launch.slurm.id != scheduler.own_job_id():
            state = launch.slurm.report().state
            if state in scheduler.WAITING or (launch.submitted and state not in (*scheduler.ENDED, scheduler.UNKNOWN)):
                raise _taken(run, f"Slurm job {launch.slurm.id} is {state.lower()} for")
        yield


@dataclass(frozen=True)
class Status:
    state: str  # pending, running, finished, stopped, failed or unknown
    step: int
    steps: int | None
    loss: float | None
    seconds_left: float | None  # Of training, at the pace of the latest steps.
    checkpoint: int | None
    error: str | None
    log: str
    job_id: str | None
    slurm_state: str | None
    slurm_reason: str | None
    slurm_time_left: str | None


def launch_of(run: Run) -> Launch:
    if not (launch := latest_launch(run)):
        raise InputError(f"no job has been launched in {run.path}; give the run.dir of a `vlmkit train`")
    return launch


def _log(run: Run, launch: Launch) -> Path:
    exchange = Exchange.named(run, launch.name)
    if not (launch.slurm and launch.slurm.log):
        return exchange.console
    recorded = Path(launch.slurm.log)
    moved = exchange.folder / recorded.name  # With the run.
    return moved if moved.exists() else recorded


def _state(run: Run, launch: Launch, slurm_state: str | None) -> tuple[str, RunError | None]:
    exchange = Exchange.named(run, launch.name)
    if slurm_state in scheduler.WAITING:
        return "pending", None
    if is_locked(run) or (launch.submitted and slurm_state not in (*scheduler.ENDED, scheduler.UNKNOWN)):
        return "running", None
    if (result := exchange.read_result()) is not None:
        return "stopped" if "stopped" in result else "finished", None
    if exchange.stop.exists() or slurm_state == "CANCELLED":
        return "stopped", None
    if failure := exchange.read_failure():
        return "failed", failure
    if launch.slurm and launch.submitted:
        if slurm_state == scheduler.UNKNOWN:
            return "unknown", RunError("Slurm does not answer here; ask on a login node")
        return "failed", failure_of(launch.slurm, str(slurm_state), exchange)
    return "failed", RunError(f"it was killed, on {launch.host}; the same command resumes it")


def status(run: Run, launch: Launch) -> Status:
    report = launch.slurm.report() if launch.slurm else None
    state, error = _state(run, launch, report.state if report else None)
    lines = [line for line in run.read_metrics() if "loss" in line][-_STEPS_TIMED:]
    step = lines[-1]["step"] if lines else 0
    steps = read_json(run.manifest).get("steps") if run.manifest.exists() else None
    pace = statistics.median(line["step_seconds"] for line in lines) if lines else None
    return Status(
        state=state,
        step=step,
        steps=steps,
        loss=lines[-1]["loss"] if lines else None,
        seconds_left=max(0, steps - step) * pace if steps and pace else None,
        checkpoint=max(run.saved_steps(), default=None),
        error=str(error) if error else None,
        log=str(_log(run, launch)),
        job_id=launch.slurm.id if launch.slurm else None,
        slurm_state=report.state if report else None,
        slurm_reason=report.reason if report and state == "pending" else None,
        slurm_time_left=report.time_left if report and state == "running" else None,
    )


def _is_active(run: Run, launch: Launch) -> bool:
    return _state(run, launch, launch.slurm.report().state if launch.slurm else None)[0] in ACTIVE


def show_log(run: Run, launch: Launch, out: TextIO, follow: bool) -> None:
    log = Follower(_log(run, launch), functools.partial(print, end="", file=out, flush=True))
    while follow and _is_active(run, launch):
        log.copy()
        time.sleep(3 * _POLL_SECONDS)
    log.copy()
    now = status(run, launch)
    if now.state == "pending":
        print(f"Job {now.job_id} is waiting in the queue.", file=out)
    elif now.error and not launch.submitted:  # Slurm's log has it already.
        print(f"error: {now.error}", file=out)


def cancel(run: Run, launch: Launch, seconds: float) -> None:
    """Have the job save and stop. Slurm ends one that is waiting, or that takes more than `seconds`."""
    write_whole(Exchange.named(run, launch.name).stop, "SIGTERM")
    deadline, cancelled = time.monotonic() + seconds, False
    while _is_active(run, launch):
        late = time.monotonic() > deadline
        waiting = launch.slurm and launch.slurm.report().state in scheduler.WAITING
        if launch.slurm and not cancelled and (waiting or (late and launch.submitted)):
            launch.slurm.cancel()
            cancelled = True
        elif late and not cancelled:  # The user's own allocation may hold other work.
            raise RunError(f"the job on {launch.host} has not stopped yet; it will once its step is saved")
        time.sleep(_POLL_SECONDS)
