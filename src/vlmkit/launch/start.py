"""Run a job: a single rank in this process, and more through the launcher."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from vlmkit.errors import InputError
from vlmkit.launch.local import launch_local, rank_script
from vlmkit.launch.rank import run_task
from vlmkit.planning.job import Job, Task
from vlmkit.training.console import Console


def start(job: Job, stream: TextIO) -> dict[str, Any]:
    """Return the task's result. What it says to the user goes to `stream`, and all else to its logs."""
    job.run.check_format()
    if job.task == Task.VERIFY:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Or Transformer Engine's fp32 would be TF32.
    # A copy of the stream, as the original is about to be pointed at a log.
    with os.fdopen(os.dup(stream.fileno()), "w", errors="backslashreplace") as out, _log_folder(job) as logs:
        console = Console(out, interactive=out.isatty())
        if job.layout.world > 1:
            return launch_local(job, console, logs)
        os.environ.pop("LOCAL_RANK", None)
        return run_task(job, console, logs / "rank_0.log")


def describe_launch(job: Job) -> str:
    if job.layout.world == 1:
        return "One rank, in the calling process: there is no launch script."
    script = rank_script(job, Path("TEMPORARY_FOLDER"), job.run.logs)
    return f"NeMo-Run starts {job.layout.world} ranks with torchrun, each running:\n{script}"


@contextlib.contextmanager
def _log_folder(job: Job) -> Iterator[Path]:
    """Only training writes to the run folder. Other tasks' logs are kept only if a message points at them."""
    if job.task != Task.TRAIN:
        logs = Path(tempfile.mkdtemp(prefix=f"vlmkit-{job.task}-"))
        try:
            yield logs
        except (InputError, KeyboardInterrupt):
            shutil.rmtree(logs)
            raise
        shutil.rmtree(logs)
        return
    run = job.run
    if not run.manifest.exists() and (run.config.exists() or run.metrics.exists()) and not run.logs.exists():
        raise InputError(f"run.dir={run.path} holds files that vlmkit did not write and would replace; choose another")
    try:
        run.logs.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run.logs / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another job is writing {run.path}; wait for it, or choose another run.dir") from None
    except OSError as error:
        raise InputError(f"run.dir={run.path} cannot be written ({error.strerror}); choose another") from None
    with lock:
        yield run.logs
