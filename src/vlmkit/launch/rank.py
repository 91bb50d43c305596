"""What each rank runs. `python -m vlmkit.launch.rank TASK FOLDER LOGS` is one rank of a launched job."""

import contextlib
import gc
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vlmkit.config.run_folder import write_whole
from vlmkit.errors import RunError
from vlmkit.launch.exchange import Exchange
from vlmkit.planning.job import Job, Task
from vlmkit.planning.resolve import reopen
from vlmkit.training.console import Console


@contextlib.contextmanager
def output_to(log: Path) -> Iterator[None]:
    """Send what libraries print, from Python or C, to a file."""
    streams = (sys.stdout, sys.stderr)
    originals = {number: os.dup(number) for number in (1, 2)}
    with log.open("a") as file:
        try:
            for stream, number in zip(streams, originals, strict=True):
                stream.flush()
                os.dup2(file.fileno(), number)
            yield
        finally:
            for stream, (number, original) in zip(streams, originals.items(), strict=True):
                stream.flush()
                os.dup2(original, number)
                os.close(original)


def run_task(job: Job, console: Console, log: Path) -> dict[str, Any]:
    """Any failure comes out as a RunError, with its traceback in the log."""
    with output_to(log):
        try:
            return _import_and_run(job, console)
        except RunError:
            traceback.print_exc()
            raise
        except SystemExit:  # How Lightning answers Ctrl-C.
            raise KeyboardInterrupt from None
        except Exception as error:
            traceback.print_exc()
            reason = f"{type(error).__name__}: {str(error).strip()[:600]}"
            if "out of memory" in reason.lower() or "can't allocate memory" in reason:
                reason += (
                    "\nTry train.recompute=full, or a lower data.seq_length, data.max_pixels or train.micro_batch."
                )
            raise RunError(f"{reason}\nThe traceback is in {log}") from error


def _import_and_run(job: Job, console: Console) -> dict[str, Any]:
    gc.disable()  # Imports create millions of objects and no garbage, and collecting takes a fifth of their time.
    from vlmkit.training.backend_choice import choose_backend

    backend_reason = choose_backend(job.config)
    from vlmkit.training.run import evaluate, train
    from vlmkit.verification.run import verify

    gc.freeze()
    gc.enable()
    return {Task.TRAIN: train, Task.EVAL: evaluate, Task.VERIFY: verify}[job.task](job, console, backend_reason)


def main(task: str, folder: str, logs: str) -> None:
    exchange, rank = Exchange(Path(folder)), int(os.environ["RANK"])
    out: TextIO = (exchange.console if rank == 0 else Path(os.devnull)).open(
        "a", buffering=1, errors="backslashreplace"
    )
    console = Console(out, interactive=exchange.interactive.exists(), is_first_rank=rank == 0)
    try:
        result = run_task(reopen(exchange.config, Task(task)), console, Path(logs) / f"rank_{rank}.log")
    except RunError as error:
        failure = {"time": time.time(), "rank": rank, "message": str(error), "status": error.exit_status}
        write_whole(exchange.failure(rank), json.dumps(failure))
        os._exit(error.exit_status)  # A normal exit could wait on collectives that will never finish.
    if rank == 0:
        write_whole(exchange.result, json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
