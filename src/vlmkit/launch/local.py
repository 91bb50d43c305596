"""Start this machine's ranks, through NeMo-Run's LocalExecutor and torchrun."""

import contextlib
import fcntl
import functools
import math
import os
import re
import signal
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, TextIO

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import write_whole
from vlmkit.base.hardware import usable_cores
from vlmkit.base.process import STOP_SIGNALS, StopRequest, changed, handling
from vlmkit.config.files import to_yaml
from vlmkit.job.job import Job
from vlmkit.launch.exchange import Exchange, LocalLauncher, is_plain, rank_script
from vlmkit.launch.output import Follower, output_to, show

_POLL_SECONDS = 0.1
_SECONDS_TO_END = 5  # After a failure. A rank that is still there then is frozen.
_SECONDS_TO_SAVE = 1800  # What torchrun allows after a signal to it. Its own 30 are too few for a large model.
_DEFAULT_PORT = 29500
_VANISHED = "was killed, or crashed"


def meeting_point(job: Job) -> tuple[str, int] | None:
    """Return where the machines of a cluster with no scheduler meet, or None for one machine."""
    launcher = job.config.launcher
    nodes, address, node = launcher.nodes or 1, launcher.master_addr, launcher.node_rank
    if nodes == 1:
        if address or node or launcher.master_port:
            raise InputError("launcher.master_addr, master_port and node_rank are for several machines; set nodes")
        return None
    if not address or node is None:
        raise InputError(
            f"launcher.nodes={nodes} needs launcher.master_addr, the first machine's address, and on each machine "
            f"its launcher.node_rank, 0 to {nodes - 1}. To submit to a queue instead, add launcher=slurm"
        )
    if node >= nodes:
        raise InputError(f"launcher.node_rank={node} must be below launcher.nodes={nodes}")
    if not re.fullmatch(r"\w[\w.-]*|\[[0-9a-fA-F:]+\]", address, re.ASCII):
        raise InputError(f"launcher.master_addr={address} is not a host name or an address; the port has its own key")
    return address, launcher.master_port or _DEFAULT_PORT


def local_script(job: Job, exchange: Exchange, launcher: LocalLauncher) -> str:
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // (job.config.launcher.devices or 1)))
    return rank_script(job, sys.executable, [exchange.folder, launcher.folder], {"OMP_NUM_THREADS": threads})


def launch_local(job: Job, exchange: Exchange, out: TextIO) -> dict[str, Any]:
    node, logs = job.config.launcher.node_rank or 0, exchange.logs(job)
    log = logs / f"launcher_{node}.log"
    # NeMo-Run cannot start a script whose path needs quotes, as the run folder's may.
    parent = None if is_plain(Path(tempfile.gettempdir())) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="vlmkit-", dir=parent) as folder, output_to(log):
        launcher = LocalLauncher(Path(folder))
        launcher.config.write_text(to_yaml(job.config), encoding="utf-8")
        if out.isatty():
            launcher.interactive.touch()
        with launcher.lifeline.open("w") as lifeline, changed(os.environ, _torchrun_variables(job)):
            fcntl.flock(lifeline, fcntl.LOCK_EX)
            try:
                succeeded = _Supervisor(job, exchange, launcher, out).run()
            finally:
                report = "".join(log.read_text(errors="replace") for log in launcher.folder.glob("**/combined.log"))
                with contextlib.suppress(OSError):
                    print(report)
    result = exchange.read_result()
    if succeeded and (result is not None or node):
        return result or {}
    raise _cause(exchange, report, log)


def _torchrun_variables(job: Job) -> dict[str, str]:
    # torchrun must be this environment's, which need not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    variables = {"PATH": path, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_SAVE)}
    if point := meeting_point(job):
        variables |= {"MASTER_ADDR": point[0], "MASTER_PORT": str(point[1])}
        variables["NODE_RANK"] = str(job.config.launcher.node_rank)
    return variables


class _Supervisor:
    """Relays what the ranks say, passes a signal on to them, and sees that none is left after a failure."""

    def __init__(self, job: Job, exchange: Exchange, launcher: LocalLauncher, out: TextIO) -> None:
        self._job, self._exchange, self._launcher = job, exchange, launcher
        self._show = functools.partial(show, stream=out)
        self._stop, self._stop_sent, self._started, self._deadline = StopRequest(), False, False, math.inf

    def run(self) -> bool:
        from vlmkit.launch.nemo import AppState, experiment, run

        config = self._job.config.launcher
        # torchrun's default rendezvous would number the machines itself.
        torchrun = run.Torchrun(rdzv_backend="static" if meeting_point(self._job) else "c10d")
        executor = run.LocalExecutor(ntasks_per_node=config.devices, nodes=config.nodes, launcher=torchrun)
        script = run.Script(inline=local_script(self._job, self._exchange, self._launcher))
        said = Follower(Path(os.devnull) if config.node_rank else self._exchange.console, self._show)
        with handling(STOP_SIGNALS, self._stop.note), experiment("local", self._launcher.folder) as ranks:
            ranks.add(script, executor=executor, name="ranks")
            with handling((signal.SIGUSR1,), signal.SIG_IGN):  # torchrun would die of it, and inherits this.
                ranks.run(tail_logs=False)
            try:
                with handling(STOP_SIGNALS, self._stop.note):  # torchx has put in handlers of its own.
                    while True:
                        state = ranks.jobs[0].status(ranks._runner)
                        said.copy()
                        if state in (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED):
                            return bool(state == AppState.SUCCEEDED)  # NeMo-Run raises nothing for a failed job.
                        self._look()
                        time.sleep(_POLL_SECONDS)
            finally:
                self._kill_ranks()
                ranks.cancel("ranks")
                ranks.detach = True  # Or it would wait, for seconds, to be told what we know.

    def _pids(self) -> dict[Path, int]:
        pids = {}
        for path in self._launcher.folder.glob(self._launcher.pid_file("*").name):
            with contextlib.suppress(FileNotFoundError):
                pids[path] = int(path.read_text())
        return pids

    def _look(self) -> None:
        pids = self._pids()
        self._started |= bool(pids)
        if self._stop.number and not self._stop_sent:
            self._stop_sent = True
            write_whole(self._exchange.stop, signal.Signals(self._stop.number).name)
            if not self._started:
                raise KeyboardInterrupt
            if self._stop.number == signal.SIGINT:
                self._show("\nStopping once this step is saved. Ctrl-C again stops at once.\n")
        for path, pid in pids.items():
            if not _signal(pid, 0) and path.exists():
                log = self._exchange.logs(self._job) / f"rank_{path.stem}.log"
                self._exchange.report(RunError(f"rank {path.stem} {_VANISHED}; see {log}"))
        if self._started and self._exchange.failure.exists():
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_END)
        if time.monotonic() > self._deadline:
            self._kill_ranks()

    def _kill_ranks(self) -> None:
        for path, pid in self._pids().items():
            _signal(pid, signal.SIGKILL)
            path.unlink(missing_ok=True)


def _signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return False
    return True


def _cause(exchange: Exchange, report: str, log: Path) -> RunError:
    failure = exchange.read_failure()
    # torchrun's summary has the signals. It ends the other ranks with SIGTERM, so that one is not the cause.
    signals = dict(re.findall(r"rank\s+: (\d+) \(local_rank: \d+\)\s+exitcode\s+: -(?!15\b)(\d+)", report))
    if signals and (not failure or _VANISHED in str(failure)):
        rank = next((rank for rank in signals if str(failure).startswith(f"rank {rank} ")), min(signals))
        hint = ", as happens when memory runs out" if int(signals[rank]) == signal.SIGKILL else ""
        rank_log = log.with_name(f"rank_{rank}.log")
        return RunError(f"rank {rank} was ended by signal {signals[rank]}{hint}; see {rank_log}")
    if failure:
        return failure
    said = re.findall(r"\]:error: (.*)", report) or re.findall(r"^[\w.]*Error: .*", report, re.MULTILINE)[-1:]
    return RunError(f"the ranks did not finish{''.join(f' ({line})' for line in said[:1])}; see {log}")
