"""The processes that train: vlmkit and its peers."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.speed.trial import Step, Trial

_ROOT = Path(__file__).parents[2]


@dataclass
class Run:
    """One trainer's process. Between its turns it is stopped, with its workers and their threads."""

    name: str
    trial: Trial
    _connection: Connection
    steps: list[Step] = field(default_factory=list)
    void: str | None = None
    _group: int | None = None

    def wait_until_ready(self) -> None:
        self._group = self._receive()
        if not self.void:
            self._receive()
        self._signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        if self.void:
            return
        self._signal(signal.SIGCONT)
        with contextlib.suppress(ConnectionError):
            self._connection.send("go")
        if step := self._receive():
            self.steps.append(step)
        self._signal(signal.SIGSTOP)

    def end(self) -> None:
        self._signal(signal.SIGKILL)
        self._connection.close()

    def _receive(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            message = "was killed" if self._group else "does not start"
        if isinstance(message, str):
            self.void, message = message, None
        return message

    def _signal(self, number: signal.Signals) -> None:
        if self._group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._group, number)


class Contender:
    """A trainer's interpreter, which starts on its imports at once."""

    def __init__(self, name: str, module: str, python: str, log: Path) -> None:
        self.name, self._command, self._log = name, [python, "-m", module], log
        self._start_server()

    @contextlib.contextmanager
    def started(self, trial: Trial) -> Iterator[Run]:
        trial, (ours, theirs) = replace(trial, out=tempfile.mkdtemp(dir=trial.out)), Pipe()
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
            ours.send(trial)
        run = Run(self.name, trial, ours)
        try:
            yield run
        finally:
            run.end()
            shutil.rmtree(trial.out, ignore_errors=True)
            if trial.on_gpu:  # CUDA does not survive a fork, so the server itself has trained.
                self.stop()
                self._start_server()

    def _start_server(self) -> None:
        self._requests, theirs = socket.socketpair()
        # With more than one GPU in sight, the Trainer would spread a batch over them.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": first_gpu}
        with theirs, self._log.open("a") as log:
            self._server = subprocess.Popen(self._command, cwd=_ROOT, env=env, stdin=theirs, stdout=log, stderr=log)

    def stop(self) -> None:
        self._requests.close()
        self._server.kill()
        self._server.wait()
