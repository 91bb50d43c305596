"""How one launch and its ranks talk: by files, so that no user text passes through a shell, which a thread watches."""

import contextlib
import faulthandler
import fcntl
import json
import math
import os
import re
import shlex
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self, TextIO

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import read_json
from vlmkit.base.process import heartbeat, stop_request
from vlmkit.job.job import Job, Task
from vlmkit.runs.run import Run

STOP_MARGIN = 2  # Times a step and a save. The save may have to wait for one in the background.
STOPPED_EARLY = "stopped on request, with nothing new to save"
_TICK_SECONDS = 0.5
_STACK_SECONDS = 2  # For the other ranks' own timers to write their stacks.
_STALLED = "no progress"
_STDERR = 2


class Exchange:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "config.yaml"
        self.console = folder / "console.txt"  # What the first rank says to the user.
        self.result = folder / "result.json"
        self.failure = folder / "failure.json"  # The first one. The ranks end when they see it.
        self.stop = folder / "stop"  # Asks the ranks to save and stop, as if on the signal that it names.

    @classmethod
    def named(cls, run: Run, name: str) -> Self:
        return cls(run.logs / "launches" / name)

    @classmethod
    def new(cls, job: Job, meeting: str | None = None) -> Self:
        """Processes that start apart find the same one by the name of their `meeting`."""
        return cls.named(job.run, f"{job.task}_{meeting or time.strftime('%Y%m%d-%H%M%S_') + uuid.uuid4().hex[:4]}")

    def logs(self, job: Job) -> Path:
        return job.run.logs if job.task == Task.TRAIN else self.folder

    def open(self) -> None:
        """Make the folder, or clear what an earlier launch under its name left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in (self.result, self.failure, self.stop):
            path.unlink(missing_ok=True)
        self.console.write_text("")

    def report(self, error: RunError) -> bool:
        """Return whether this is the first failure. Later ones only follow from it."""
        try:
            with self.failure.open("x") as stream:
                stream.write(json.dumps({"status": error.exit_status, "message": str(error)}))
        except FileExistsError:
            return False
        except OSError:  # A full disk; the caller prints the error too.
            pass
        return True

    def read_failure(self) -> RunError | None:
        with contextlib.suppress(InputError):
            failure = read_json(self.failure)
            return (InputError if failure["status"] == InputError.exit_status else RunError)(failure["message"])
        return None

    def read_result(self) -> dict[str, Any] | None:
        return read_json(self.result) if self.result.exists() else None


def rank_script(job: Job, python: str, folders: list[Path], defaults: dict[str, str]) -> str:
    """What each launched rank runs. NeMo-Run quotes neither arguments nor variables, so it gets a script."""
    variables = defaults | job.config.launcher.env
    exports = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    command = [python, "-P", "-m", "vlmkit.launch.rank", job.task, *map(str, folders)]
    return "\n".join(["trap '' USR1  # Until Python handles it.", *exports, f"exec {shlex.join(command)}"]) + "\n"


def is_plain(path: Path) -> bool:
    """Whether a shell reads the path as it is, with no quotes."""
    return bool(re.fullmatch(r"[\w@+=./-]+", str(path), re.ASCII))


class LocalLauncher:
    """The private folder of the launcher on this machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "config.yaml"
        self.lifeline = folder / "lifeline"  # Locked for as long as the launcher lives.
        self.interactive = folder / "interactive"  # Exists if the console is shown on a terminal.

    def pid_file(self, rank: int | str) -> Path:
        """A rank removes its own when it ends, so one that outlasts its process tells of a kill or a crash."""
        return self.folder / f"{rank}.pid"

    def is_gone(self) -> bool:
        with contextlib.suppress(FileNotFoundError), self.lifeline.open() as lifeline:
            try:
                fcntl.flock(lifeline, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True


@dataclass
class Watch:
    """A thread in each rank that ends it when the job cannot go on, wherever the main thread is stuck."""

    job: Job
    exchange: Exchange
    rank: int
    errors: TextIO
    launcher: LocalLauncher | None = None
    old_failure: int | None = None  # The time stamp of a failure that is not this launch's.
    time_limit: float = math.inf  # When Slurm ends the job, by the monotonic clock.
    _began: float = field(default_factory=time.monotonic)
    _parent: int = field(default_factory=os.getppid)
    _stop_seen: bool = False
    _ending: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_TICK_SECONDS):
                with contextlib.suppress(OSError):  # A shared disk may fail for a moment.
                    self._look()

        thread = threading.Thread(target=watch, name="watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def failure_stamp(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return self.exchange.failure.stat().st_mtime_ns
        return None

    def _look(self) -> None:
        if time.monotonic() > heartbeat.deadline + _STACK_SECONDS:
            seconds, logs = self.job.config.train.stall_seconds, self.exchange.logs(self.job)
            self.end(
                RunError(
                    f"{_STALLED} for {seconds} seconds. Each rank's stack is at the end of its log in {logs}. "
                    "If a step or a save can take that long, raise train.stall_seconds"
                )
            )
        if self.failure_stamp() not in (None, self.old_failure):
            if str(self.exchange.read_failure()).startswith(_STALLED):
                faulthandler.dump_traceback(_STDERR)
            self.end(None)
        if (self.launcher and self.launcher.is_gone()) or (self.job.layout.world > 1 and os.getppid() != self._parent):
            self.end(RunError(f"the launcher of rank {self.rank} was killed"))
        if self._is_time_to_save() and not stop_request.number:  # A queued job's warning cannot be moved.
            stop_request.number = signal.SIGUSR1
        if self.rank == 0 and not self._stop_seen and self.exchange.stop.exists():
            self._stop_seen = True
            if signal.getsignal(signal.SIGTERM) != stop_request.note:  # Training has not begun, or this is no training.
                self.end(RunError(STOPPED_EARLY))
            stop_request.number = signal.Signals.__members__.get(self.exchange.stop.read_text(), signal.SIGTERM)

    def _is_time_to_save(self) -> bool:
        now = time.monotonic()
        is_late = self.time_limit - now < now - self._began  # Half of each stint is left for training.
        return is_late and self.time_limit - now < STOP_MARGIN * self.job.run.seconds_to_stop()

    def end(self, error: RunError | None) -> NoReturn:
        """Only the first failure is shown. A normal exit could wait on collectives that will never finish."""
        with self._ending, contextlib.suppress(OSError):
            if self.old_failure and self.failure_stamp() == self.old_failure:
                self.exchange.failure.unlink(missing_ok=True)
            if error and self.exchange.report(error):
                print(f"error: {error}", file=self.errors, flush=True)
                if not str(error).startswith(_STALLED):
                    self.exit(error.exit_status)
            # torchrun and srun kill all ranks when one exits, so leave the others time to have their say.
            if self.job.layout.world > 1:
                time.sleep(3 * _TICK_SECONDS)
        self.exit((self.exchange.read_failure() or RunError).exit_status)

    def exit(self, status: int) -> NoReturn:
        if self.launcher:
            self.launcher.pid_file(self.rank).unlink(missing_ok=True)
        os._exit(status)
