"""A trainer for the benchmark's driver. It has a worker that never rests, and `trial.model` says how it goes wrong."""

import os
import signal
from pathlib import Path

from benchmarks.speed.trial import serve


def train(trial, turns):
    if not (worker := os.fork()):
        while trial.model == "sound":
            pass
        os._exit(0)
    Path(trial.out, "pids").write_text(f"{os.getpid()} {worker}")
    turns.ready()
    for step in range(trial.steps):
        with Path(trial.data).open("a") as order:
            order.write(str(trial.batch))
        if step == 3 and trial.model == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 3 and trial.model == "raises":
            raise MemoryError("no\nroom")
        turns.step_ended(loss=2.001 if trial.model == "other loss" else 2.0, trainable=9 + (trial.model == "more"))


if __name__ == "__main__":
    serve(train)
