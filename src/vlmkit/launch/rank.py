"""What each rank runs. `python -m vlmkit.launch.rank TASK EXCHANGE [LAUNCHER]` is one rank of a launched job."""

import atexit
import contextlib
import gc
import json
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from vlmkit.base.errors import OUT_OF_MEMORY, RunError, way_out
from vlmkit.base.files import write_whole
from vlmkit.base.hardware import allocation
from vlmkit.base.process import stop_request
from vlmkit.base.text import Console
from vlmkit.config.compose import read_config
from vlmkit.job.job import Job, Task
from vlmkit.launch import scheduler
from vlmkit.launch.exchange import Exchange, LocalLauncher, Watch
from vlmkit.launch.output import copy_of, output_to, tee
from vlmkit.launch.status import writing
from vlmkit.resolve.machine import with_accelerator
from vlmkit.resolve.settle import job_of
from vlmkit.resolve.ways import ways_after_running_out

if TYPE_CHECKING:
    from lightning.pytorch import Callback

_LOST_TOUCH = re.compile(r"Dist(Backend|Network|Store)Error|Connection (closed|reset)|Broken pipe|gloo/transport")
_SECONDS_FOR_THE_CAUSE = 3
_FIRST_PORT, _PORTS = 20_000, 10_000


class Hooks(NamedTuple):
    """What a script adds to a training run."""

    callbacks: "Sequence[Callback]"
    functions: dict[str, Callable[..., Any]]  # By their names in StepFunctions.


def run_rank(watch: Watch, out: TextIO | None, interactive: bool, hooks: Hooks | None = None) -> dict[str, Any]:
    """Do this rank's part of the task. With other ranks, a failure ends the process; alone, it is a RunError."""
    job, exchange, first = watch.job, watch.exchange, watch.rank == 0
    said = tee(exchange.console, out) if first else tee(Path(os.devnull), None)
    log = exchange.logs(job) / f"rank_{watch.rank}.log"
    with output_to(log), watch.watching(), _sharing_cores(job):
        try:
            with writing(job.run) if first and job.task == Task.TRAIN else contextlib.nullcontext():
                result = _import_and_run(job, Console(said, interactive, first), hooks)
                if first:
                    write_whole(exchange.result, json.dumps(result))
                return result
        except (KeyboardInterrupt, SystemExit):  # The second is how Lightning answers Ctrl-C.
            with contextlib.suppress(OSError):
                exchange.stop.touch()
            if job.layout.world > 1:
                watch.end(RunError("stopped by Ctrl-C, with nothing new saved"))
            raise KeyboardInterrupt from None
        except Exception as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            failure = error if isinstance(error, RunError) else _explained(error, watch, log)
            if job.layout.world == 1:
                exchange.report(failure)
                raise failure from error
            if _LOST_TOUCH.search(f"{type(error).__name__}: {error}"):
                time.sleep(_SECONDS_FOR_THE_CAUSE)  # Another rank has failed, and is the one to be heard.
            watch.end(failure)


@contextlib.contextmanager
def _sharing_cores(job: Job) -> Iterator[None]:
    """Short of cores, gloo's threads spin whenever they preempt a lock's holder. Batch threads preempt none."""
    with contextlib.ExitStack() as undo:
        if job.config.launcher.accelerator != "cuda" and job.layout.world > 1 and sys.platform == "linux":
            with contextlib.suppress(OSError):
                earlier = os.sched_getscheduler(0), os.sched_getparam(0)
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, *earlier)
        yield


def _explained(error: Exception, watch: Watch, log: Path) -> RunError:
    reason = f"{type(error).__name__}: {str(error).strip()[:600]}"
    if advice := way_out(error):
        accelerator = watch.job.config.launcher.accelerator
        if advice == OUT_OF_MEMORY and (accelerator == "cpu" or (accelerator == "cuda" and "CUDA" in reason)):
            advice = "\n".join(ways_after_running_out(watch.job)) or advice
        reason += f"\n{advice}"
    who = f"rank {watch.rank} failed: " if watch.job.layout.world > 1 else ""
    return RunError(f"{who}{reason}\nThe traceback is in {log}")


def _import_and_run(job: Job, console: Console, hooks: Hooks | None) -> dict[str, Any]:
    """Only a script passes `hooks`, and its process goes on afterwards."""
    collects = gc.isenabled()
    gc.disable()  # Imports create millions of objects and no garbage, and collecting takes a fifth of their time.
    try:
        os.environ.update({name: str(value) for name, value in job.config.launcher.env.items()})
        job = replace(job, config=with_accelerator(job.config))  # A queued rehearsal takes what its node has.
        _set_environment(job)
        from vlmkit.engine.backend_choice import choose_backend

        job, backend_reason = choose_backend(job, in_script=hooks is not None)
        from vlmkit.engine.steps import StepFunctions
        from vlmkit.parallel.busy_cores import yielding_cores
        from vlmkit.training.evaluation import evaluate
        from vlmkit.training.run import train
        from vlmkit.verification.run import verify

        if hooks is None:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
    finally:
        if collects:
            gc.enable()
    with yielding_cores() if job.config.launcher.accelerator == "cpu" else contextlib.nullcontext():
        if hooks:
            return train(job, console, backend_reason, StepFunctions(**hooks.functions), hooks.callbacks)
        return {Task.TRAIN: train, Task.EVAL: evaluate, Task.VERIFY: verify}[job.task](job, console, backend_reason)


def _set_environment(job: Job) -> None:
    """Before torch loads. Under srun, it sets what torchrun would have."""
    env, launcher = os.environ, job.config.launcher
    if launcher.accelerator == "cuda" and "PYTORCH_CUDA_ALLOC_CONF" not in env:  # The same setting's older name.
        env.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # Rows of changing length fragment memory.
    if launcher.accelerator == "cuda" and job.layout.sequence_shards > 1:
        env.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's overlap relies on kernels starting in order.
    if job.task == Task.VERIFY or job.config.train.precision == "fp32":
        env["NVIDIA_TF32_OVERRIDE"] = "0"  # Or Transformer Engine's fp32 would be TF32.
    if job.layout.world == 1:
        env.pop("LOCAL_RANK", None)
    elif (tasks := allocation()) and tasks.starter == "srun":
        env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
        from lightning.fabric.plugins.environments import SLURMEnvironment

        local_rank = "0" if tasks.binds_gpus else env["SLURM_LOCALID"]
        env.update(RANK=str(tasks.rank), WORLD_SIZE=str(tasks.world), LOCAL_RANK=local_rank)
        env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(env["SLURM_STEP_NODELIST"]))
        port = _FIRST_PORT + (10 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % _PORTS
        env["MASTER_PORT"] = str(launcher.master_port or env.get("MASTER_PORT") or port)


def main(task: str, folder: str, launcher_folder: str | None = None) -> None:
    signal.signal(signal.SIGUSR1, stop_request.note)
    exchange, launcher = Exchange(Path(folder)), LocalLauncher(Path(launcher_folder)) if launcher_folder else None
    rank = int(os.environ["RANK" if launcher else "SLURM_PROCID"])
    if launcher:
        write_whole(launcher.pid_file(rank), str(os.getpid()))
    try:
        job = job_of(read_config((launcher or exchange).config), Task(task))
    except RunError as error:
        if exchange.report(error):
            error.show()
        sys.exit(error.exit_status)
    watch = Watch(job, exchange, rank, copy_of(sys.stderr), launcher)
    if rank == 0 and not launcher and job.task == Task.TRAIN and not job.config.launcher.warn_seconds:
        watch.time_limit = time.monotonic() + scheduler.own_seconds_left()
    try:
        run_rank(watch, None if launcher else copy_of(sys.stdout), bool(launcher and launcher.interactive.exists()))
    except RunError as error:  # Of a lone rank.
        watch.exit(error.show())
    watch.exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
