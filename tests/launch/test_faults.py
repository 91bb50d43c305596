"""SIGKILL at seeded random moments of a two-rank run. `make test-faults` runs the long form, of 30 kills."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support.commands import metrics, train_on_ranks
from tests.support.ranks import free_port
from tests.support.runs import (
    Started,
    as_rank,
    assert_same_tensors,
    lines_of,
    saved_steps,
    saved_tensors,
    short_run,
    untimed,
    wait_for,
    write_samples,
)

SEED = int(os.environ.get("VLMKIT_FAULT_SEED", 0))
LONG = [
    ("launcher", "parallel.pp=2", 6),
    ("launcher", "launcher.devices=2", 6),
    ("joined", "parallel.pp=2", 9),
    ("joined", "launcher.devices=2", 9),
]


@contextlib.contextmanager
def started(way, words):
    """Yield the commands. Joined ranks are forked, which saves their imports, and have no launcher to end them."""
    with contextlib.ExitStack() as stack:
        port = free_port()
        commands = [Started(*words)] if way == "launcher" else [as_rank(rank, port, words) for rank in (0, 1)]
        yield [stack.enter_context(command) for command in commands]


def victims(commands):
    if len(commands) == 2:
        return {f"rank {rank}": command.pid for rank, command in enumerate(commands)}
    (job,) = commands
    job.wait_for(lambda: job.rank_pid(0) and job.rank_pid(1), pause=0.2)
    torchrun = min(pid for pid, variables in job.descendants().items() if "RANK" not in variables)
    return {"launcher": job.pid, "torchrun": torchrun, "rank 0": job.rank_pid(0), "rank 1": job.rank_pid(1)}


def wait_for_moment(job, moment, chance, began):
    if moment == "start":
        time.sleep(chance.uniform(0, 3))
        return
    saved, lines = max(saved_steps("run"), default=0), Path("run/metrics.jsonl")
    step = saved + chance.randint(2, 4)
    job.wait_for(lambda: lines.exists() and lines.stat().st_mtime > began, pause=0.05)
    job.wait_for(lambda: len(lines_of("run")) >= step)
    if moment == "step":  # So that the next start is a resume.
        job.wait_for(lambda: max(saved_steps("run"), default=0) > saved)
    else:
        job.wait_for(lambda: any(Path("run/checkpoints").glob(".*.partial/*.distcp")), pause=0.003)
    time.sleep(chance.uniform(0, 0.02 if moment == "save" else 0.1))


def left_over(commands, workers):
    """Forked workers do not show their mark, so they are known by their ids."""
    alive = []
    for pid in workers:
        with contextlib.suppress(OSError):
            alive += [pid] * bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return alive + [pid for command in commands for pid in command.descendants()]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("way", "layout", "kills"),
    [("launcher", "launcher.devices=2", 2), *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in LONG)],
)
def test_the_same_command_after_each_kill_ends_as_the_unbroken_run(data, tmp_path, capfd, way, layout, kills):
    chance, val = random.Random(f"{SEED} {way} {layout} {kills}"), write_samples(tmp_path / "val", count=4)
    keys = (layout, f"train.steps={5 * kills + 4}", "train.global_batch=2", "checkpoint.every=2", "data.workers=1")
    keys += (f"data.val={val}", "train.val_every=5")
    train_on_ranks(*short_run(data, "whole", *keys))
    words = ["train", *short_run(data, "run", *keys)]

    moments = (["save", "step", "start"] * kills)[:kills]
    if way == "joined":  # With nothing to end it, a rank would wait for one that was killed before they met.
        moments = [moment.replace("start", "save") for moment in moments]
    names = ["rank 1", "launcher", "rank 0", "torchrun"] if way == "launcher" else ["rank 0", "rank 1"]
    for moment, name in zip(chance.sample(moments, kills), chance.sample((names * kills)[:kills], kills), strict=True):
        began = time.time()
        with started(way, words) as commands:
            pids = victims(commands)
            wait_for_moment(commands[0], moment, chance, began)
            workers = [child.pid for pid in pids.values() for child in psutil.Process(pid).children()]
            saving = moment != "start" and any(Path("run/checkpoints").glob(".*.partial"))
            os.kill(pids[name], signal.SIGKILL)
            killed, outcomes = time.monotonic(), [command.finish(seconds=120) for command in commands]
            wait_for(lambda: not left_over(commands, workers), seconds=120, pause=0.1)  # noqa: B023
        with capfd.disabled():
            when, seconds = f"{moment}, {'mid-save' if saving else 'no save open'}", time.monotonic() - killed
            print(
                f"\n{layout}: killed {name} ({when}); all gone in {seconds:.1f} s; saved {saved_steps('run')}", end=""
            )
        for command, outcome in zip(commands, outcomes, strict=True):
            if command.pid != pids[name]:
                assert outcome.status == 1 and outcome.err.count("error: ") == 1, outcome
                assert way == "joined" or name == "torchrun" or f"error: {name} was " in outcome.err

    with started(way if kills > 2 else "joined", words) as commands:  # The short form spares a third launch.
        for command in commands:
            outcome = command.finish()
            assert (outcome.status, outcome.err) == (0, "") and not command.descendants()
    assert untimed(metrics("run")) == untimed(metrics("whole"))
    assert_same_tensors(saved_tensors("run"), saved_tensors("whole"))
    found, expected = ({path.name for path in Path(run, "checkpoints").iterdir()} for run in ("run", "whole"))
    # A kill just after the last save leaves an older one unpruned.
    assert expected <= found and all(name.removeprefix("step_").isdigit() for name in found)
