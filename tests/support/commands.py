"""Run vlmkit as a user does, or as nearly as saves the cost of imports."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.ranks import run_alone, run_ranks
from vlmkit.base.text import Console
from vlmkit.cli.main import main
from vlmkit.job.job import Task
from vlmkit.resolve.settle import settle
from vlmkit.training.run import train


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        """Assert exit status 2, no traceback, and a message with all these phrases."""
        assert self.status == 2, self.out + self.err
        assert "Traceback" not in self.out + self.err
        for phrase in phrases:
            assert str(phrase) in self.err


def vlmkit(*words, before=None):
    """The command line in a forked process, after an optional `before()` there. Several ranks start for real."""

    def call():
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            sys.stdout, sys.stderr = os.fdopen(1, "w", closefd=False), os.fdopen(2, "w", closefd=False)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` leaves it ignored.
            if before:
                before()
            try:
                status = main([str(word) for word in words])
            except SystemExit as exit_:
                status = exit_.code
            sys.stdout.flush()
            sys.stderr.flush()
            out.seek(0)
            err.seek(0)
            return Outcome(status, out.read(), err.read())

    return run_alone(call)


def vlmkit_process(*words):
    """The command line in a new interpreter, which takes some 15 seconds more."""
    done = subprocess.run([sys.executable, "-m", "vlmkit", *map(str, words)], capture_output=True, text=True)
    return Outcome(done.returncode, done.stdout, done.stderr)


def make_job(*words, task=Task.TRAIN):
    return settle(["model.backend=torch", "launcher.accelerator=cpu", *map(str, words)], task)


def rank_console():
    return Console(sys.stdout, is_first_rank=os.environ.get("RANK", "0") == "0")


def train_on_ranks(*words, **options):
    """Train under Lightning on forked ranks, without the launcher, and return the steps' metrics."""
    job = make_job(*words)
    run_ranks(job.layout.world, lambda: train(job, rank_console(), "test", **options))
    return step_metrics(job.run.path)


def metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def step_metrics(run_dir):
    return [line for line in metrics(run_dir) if "loss" in line]
