"""Which launch a run folder belongs to. Two jobs never write one."""

import contextlib
import dataclasses
import json
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_versioned, write_whole
from vlmkit.launch import scheduler
from vlmkit.launch.exchange import Exchange
from vlmkit.runs.run import Run

_RECORD_FORMAT = 1
_LOCK_SECONDS = 3  # A job that was just killed may need a moment to go, and `jobs status` tries the locks.


@dataclass(frozen=True)
class Launch:
    """The latest launch of a run's training."""

    name: str  # Of its exchange.
    slurm: scheduler.SlurmJob | None = None
    submitted: bool = False  # By us, and not by the user's own script.
    host: str = field(default_factory=socket.gethostname)

    def record(self, run: Run) -> None:
        content = {"format": _RECORD_FORMAT} | dataclasses.asdict(self)
        write_whole(run.logs / "job.json", json.dumps(content, indent=2) + "\n")


def latest_launch(run: Run) -> Launch | None:
    if not (path := run.logs / "job.json").exists():
        return None
    record = read_versioned(path, _RECORD_FORMAT)
    slurm = scheduler.SlurmJob(**record["slurm"]) if record["slurm"] else None
    return Launch(record["name"], slurm, record["submitted"], record["host"])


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
