"""Real launches through NeMo-Run and torchrun. Each costs half a minute, so each shows several things."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.commands import vlmkit
from tests.support.ranks import free_port
from tests.support.runs import (
    HOSTILE,
    Started,
    assert_follows,
    lines_of,
    saved_steps,
    short_run,
    wait_for,
    write_samples,
)


def two_nodes(*words):
    port = free_port()
    cluster = (
        "launcher.nodes=2",
        "launcher.devices=1",
        "launcher.master_addr=127.0.0.1",
        f"launcher.master_port={port}",
    )
    with (
        Started(*words, *cluster, "launcher.node_rank=1") as second,
        Started(*words, *cluster, "launcher.node_rank=0") as first,
    ):
        return first.finish(), second.finish()


def test_two_ranks_stop_on_ctrl_c_and_two_launchers_go_on_with_one_ranks_losses(tmp_path, one_rank):
    data, run = write_samples(tmp_path / f"data {HOSTILE}"), tmp_path / f"run {HOSTILE}"
    words = ["train", *short_run(data, run, "checkpoint.every=0", f"launcher.env.NOTE={HOSTILE}")]
    with Started(*words, "train.steps=100000", "launcher.devices=2", "data.workers=1") as job:
        job.wait_for(lambda: lines_of(run))
        assert job.descendants()[job.rank_pid(1)]["NOTE"] == HOSTILE
        os.kill(job.pid, signal.SIGINT)
        outcome = job.finish()
        wait_for(lambda: not job.descendants(), seconds=60)
    step = lines_of(run)[-1]["step"]
    assert (outcome.status, outcome.err) == (1, "") and saved_steps(run) == [step]
    assert "2 CPU ranks" in outcome.out and outcome.out.count("Stopped by SIGINT") == 1

    first, second = two_nodes(*words, f"train.steps={step + 3}")
    assert (first.status, first.err, second.status, second.err) == (0, "", 0, "")
    assert "Saved" in first.out and "Saved" not in second.out
    assert_follows(lines_of(run), one_rank(step + 3))


def test_when_one_rank_fails_all_stop_and_its_error_is_shown_once(tmp_path):
    data = write_samples(tmp_path / "data")
    with Started("train", *short_run(data, "run", "launcher.devices=2", "train.steps=100000")) as job:
        job.wait_for(lambda: lines_of("run"))
        (tmp_path / "data/30.png").write_bytes(b"no longer an image")
        outcome = job.finish()
        assert not job.descendants()
    (failure,) = Path("run/logs/launches").glob("*/failure.json")
    assert time.time() - failure.stat().st_mtime < 30  # A few seconds on an idle machine.
    outcome.refused("30.png")
    assert (outcome.out + outcome.err).count("error:") == 1
    status = json.loads(vlmkit("jobs", "status", "run", "--json").out)
    assert status["state"] == "failed" and "30.png" in status["error"]


@pytest.mark.exhaustive
def test_a_frozen_rank_ends_the_job(data):
    with Started(
        "train", *short_run(data, "run", "launcher.devices=2", "train.steps=100000", "train.stall_seconds=20")
    ) as job:
        job.wait_for(lambda: lines_of("run"))
        os.kill(job.rank_pid(1), signal.SIGSTOP)
        outcome = job.finish()
        assert not job.descendants()
    assert outcome.status == 1 and "no progress for 20 seconds" in outcome.err


@pytest.mark.exhaustive
def test_verify_and_eval_run_on_two_launchers(data):
    first, second = two_nodes("verify", "recipe=demo", "parallel.tp=2", "--json")
    assert first.json()["passed"] and second.status == 0
    words = short_run(data, "run", "train.steps=1", f"data.val={data}")
    assert vlmkit("train", *words).status == 0
    first, second = two_nodes("eval", *words, "--json")
    assert first.json()["loss"] == pytest.approx(vlmkit("eval", *words, "--json").json()["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ("launcher.nodes=2", "needs launcher.master_addr"),
        ("launcher.nodes=2 launcher.master_addr=127.0.0.1 launcher.node_rank=2", "must be below"),
        ("launcher.nodes=2 launcher.master_addr=$(>executed) launcher.node_rank=0", "not a host"),
        ("launcher.master_addr=127.0.0.1", "for several machines"),
        ("launcher.nodes=3 launcher.devices=1 parallel.tp=2", "launcher.nodes=4"),
        ("launcher.partition=gpu", "belongs to launcher=slurm"),
        ("launcher.env.A;B=1", "not a variable's name"),
    ],
)
def test_launcher_keys_that_cannot_work_are_refused_before_anything_starts(keys, phrase):
    vlmkit("train", "recipe=demo", "scale=tiny", *keys.split()).refused(phrase)
    assert not Path("runs").exists()


def test_a_sweep_gives_each_point_a_run_folder_and_checks_all_before_the_first(data):
    words = ["train", "--multirun", *short_run(data, "sweep", "train.steps=2")]
    vlmkit(*words).refused("nothing to sweep")
    vlmkit(*words, "parallel.tp=1,3").refused("parallel.tp=3")
    assert not Path("sweep").exists()
    assert vlmkit(*words, "optim.lr=0.001,0.002").status == 0
    rates = {path.name: lines_of(path)[-1]["lr"] for path in Path("sweep").iterdir()}
    assert rates == {"optim.lr=0.001": 0.001, "optim.lr=0.002": 0.002}


def test_jobs_refuses_a_folder_that_is_no_run():
    for action in ("status", "logs", "cancel"):
        vlmkit("jobs", action, "nowhere").refused("no job has been launched")
