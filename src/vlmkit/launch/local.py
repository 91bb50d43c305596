"""Start several ranks on this machine, through NeMo-Run's LocalExecutor and torchrun."""

import os
import re
import shlex
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from vlmkit.config.files import to_yaml
from vlmkit.config.run_folder import read_json
from vlmkit.errors import InputError, RunError
from vlmkit.launch.exchange import Exchange
from vlmkit.launch.rank import output_to
from vlmkit.planning.hardware import usable_cores
from vlmkit.planning.job import Job
from vlmkit.training.console import Console

_POLL_SECONDS = 0.1


def rank_script(job: Job, exchange: Path, logs: Path) -> str:
    """The script that each rank runs. NeMo-Run quotes neither arguments nor variables, so it gets only this."""
    variables = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // job.layout.world))
    }
    if job.config.launcher.accelerator == "cuda" and job.layout.sequence_shards > 1:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron's overlap relies on kernels starting in order.
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    command = [sys.executable, "-P", "-m", "vlmkit.launch.rank", job.task, str(exchange), str(logs)]
    return "\n".join([*exports, f"exec {shlex.join(command)}"]) + "\n"


def launch_local(job: Job, console: Console, logs: Path) -> dict[str, Any]:
    # NeMo-Run cannot start a script whose path has a space, as the run folder's may.
    with tempfile.TemporaryDirectory(prefix="vlmkit-") as folder, output_to(logs / "launcher.log"):
        exchange = Exchange(Path(folder))
        exchange.config.write_text(to_yaml(job.config), encoding="utf-8")
        exchange.console.touch()
        if console.interactive:
            exchange.interactive.touch()
        # torchrun must be this environment's, which need not be activated.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        with mock.patch.dict(os.environ, NEMORUN_HOME=folder, PATH=path):
            try:
                succeeded = _run_ranks(job, exchange, console, logs)
            finally:
                report = "".join(log.read_text(errors="replace") for log in exchange.folder.glob("**/combined.log"))
                print(report)
        if succeeded and exchange.result.exists():
            return read_json(exchange.result)
        raise _cause(exchange, report, logs)


def _run_ranks(job: Job, exchange: Exchange, console: Console, logs: Path) -> bool:
    try:
        import nemo_run as run
        from torchx.specs import AppState
    except ImportError as error:
        raise InputError(f"several ranks need NeMo-Run, which does not import ({error}); see `vlmkit doctor`") from None

    executor = run.LocalExecutor(ntasks_per_node=job.layout.world, launcher="torchrun")
    options = {"base_dir": exchange.folder, "enable_goodbye_message": False, "skip_status_at_exit": True}
    with run.Experiment(job.task.value, **options) as experiment, exchange.console.open(newline="") as said:
        experiment.add(run.Script(inline=rank_script(job, exchange.folder, logs)), executor=executor, name="ranks")
        experiment.run(tail_logs=False)
        try:
            while True:
                state = experiment.jobs[0].status(experiment._runner)
                console.out.write(said.read())
                console.out.flush()
                if state in (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED):
                    return bool(state == AppState.SUCCEEDED)  # NeMo-Run raises nothing for a failed job.
                time.sleep(_POLL_SECONDS)
        except BaseException as error:
            experiment.cancel("ranks")
            if type(error).__name__ == "SignalException":  # What torchx turns Ctrl-C and SIGTERM into.
                raise KeyboardInterrupt from None
            raise


def _cause(exchange: Exchange, report: str, logs: Path) -> RunError:
    # A rank that a signal ended left no word, and the others only saw it vanish.
    killed = re.search(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)", report)
    failure = exchange.first_failure()
    if killed and not isinstance(failure, InputError):
        hint = ", as happens when memory runs out" * (killed[1] == "9")
        return RunError(f"rank {killed[2]} was ended by signal {killed[1]}{hint}; see {logs / f'rank_{killed[2]}.log'}")
    return failure or RunError(f"the ranks did not finish; see {logs / 'launcher.log'}")
