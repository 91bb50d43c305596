"""Short runs to interrupt, and what to compare them by."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback

from tests.support.commands import Outcome
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.cli.main import main
from vlmkit.runs.run import Run

SAMPLES = 60
# Anything that a shell made of this would leave a file named `executed`.
HOSTILE = """a b'c"d;touch executed;$(touch executed)`touch executed`\n${HOME}\\é%j"""


def write_samples(folder, count=SAMPLES):
    """Chats of many lengths, every third with an image of its own."""
    folder.mkdir(exist_ok=True)
    samples = []
    for number in range(count):
        images = [noise_image(folder / f"{number}.png", 32, 32, seed=number).name] if number % 3 == 0 else []
        samples.append(chat(f"{number}?", "ab" * (1 + number * 7 % 13), images=images))
    return write_jsonl(folder / "chats.jsonl", samples)


def short_run(data, folder, *more):
    """Packed and shuffled, at a rate that does not depend on the run's length."""
    keys = ("data.seq_length=128", "optim.schedule=constant", "optim.warmup=2")
    return ["recipe=demo", "scale=tiny", *keys, f"data.train={data}", f"run.dir={folder}", *more]


def saved_steps(folder):
    return Run(Path(folder)).saved_steps()


def saved_tensors(folder, step=None):
    """Weights and optimizer state, as torch's own reader finds them."""
    checkpoint = Run(Path(folder)).checkpoint(step or saved_steps(folder)[-1])
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys() and found
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []


def lines_of(folder):
    return [line for line in Run(Path(folder)).read_metrics() if "loss" in line]


def untimed(lines):
    rates = ("tflops", "mfu")
    return [{key: value for key, value in line.items() if "second" not in key and key not in rates} for line in lines]


def assert_follows(lines, expected):
    """The same batches and, as far as two layouts can agree, the same losses."""
    counts = ("step", "samples", "tokens", "supervised_tokens", "lr")
    assert [[line[key] for key in counts] for line in lines] == [[line[key] for key in counts] for line in expected]
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=1e-5)


class After(Callback):
    """Calls `action()` on one rank, when a step has ended."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_train_batch_end(self, trainer, *details):
        if (trainer.global_step, trainer.global_rank) == (self.step, self.rank):
            self.action()


def signal_after(step, number=signal.SIGTERM, rank=0):
    return After(step, lambda: os.kill(os.getpid(), number), rank)


def wait_for(condition, seconds=400, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(pause)
    return value


class Started(contextlib.AbstractContextManager):
    """The command line in a forked process that the test goes on beside. All it starts carries a mark."""

    def __init__(self, *words, before=None):
        self._mark = uuid.uuid4().hex
        self._files = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(words, before))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, words, before):
        os.environ["VLMKIT_TEST_MARK"] = self._mark
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number, file in enumerate(self._files, start=1):
            os.dup2(file.fileno(), number)
        sys.stdout, sys.stderr = os.fdopen(1, "w", buffering=1), os.fdopen(2, "w", buffering=1)
        status = 99
        try:
            if before:
                before()
            status = main([str(word) for word in words])
        except BaseException:
            traceback.print_exc()
        os._exit(status)

    def _outcome(self):
        out, err = (os.pread(file.fileno(), 1 << 24, 0).decode() for file in self._files)
        return Outcome(self._process.exitcode, out, err)

    @property
    def ended(self):
        return self._process.exitcode is not None

    def wait_for(self, condition, **options):
        def met():
            ended, value = self.ended, condition()
            assert value or not ended, self._outcome()
            return value

        return wait_for(met, **options)

    def finish(self, seconds=400):
        wait_for(lambda: self.ended, seconds)
        return self._outcome()

    def descendants(self):
        """Return the variables of each living process that it has started, by pid."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                entries = os.fsdecode(path.read_bytes()).split("\0")
                if f"VLMKIT_TEST_MARK={self._mark}" in entries:
                    found[int(path.parent.name)] = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        return found

    def rank_pid(self, rank):
        pids = [pid for pid, variables in self.descendants().items() if variables.get("RANK") == str(rank)]
        return min(pids, default=None)  # Its data workers came later.

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()
        for pid in self.descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for file in self._files:
            file.close()


def as_rank(rank, port, words, before=lambda: None):
    """Start the command line as one of two ranks, with the variables that the user's own torchrun would set."""

    def become():
        os.environ.update(TORCHELASTIC_RUN_ID="none", GROUP_WORLD_SIZE="1", WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        before()

    return Started(*words, before=become)
