import multiprocessing
import os
import signal

import pytest
from lightning.pytorch import Callback

from tests.support.commands import metrics, train_on_ranks, vlmkit
from tests.support.runs import (
    After,
    Started,
    assert_same_tensors,
    lines_of,
    saved_steps,
    saved_tensors,
    short_run,
    signal_after,
    untimed,
)


@pytest.mark.parametrize("layout", [pytest.param("launcher.devices=2", marks=pytest.mark.exhaustive), "parallel.pp=2"])
def test_ranks_that_a_signal_reaches_in_different_steps_save_one_step_and_stop(data, layout):
    whole = train_on_ranks(*short_run(data, "whole", layout, "train.steps=6"))
    words = short_run(data, "broken", layout, "train.steps=6")
    signals = [signal_after(2, signal.SIGUSR1, rank=1), signal_after(3, signal.SIGUSR1, rank=0)]
    assert len(train_on_ranks(*words, callbacks=signals)) == 2
    assert saved_steps("broken") == [2]
    assert untimed(train_on_ranks(*words)) == untimed(whole)
    assert_same_tensors(saved_tensors("broken"), saved_tensors("whole"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_data_workers_outlive_a_signal_to_the_whole_job(data, number):
    def signal_workers():
        workers = multiprocessing.active_children()
        assert len(workers) == 3  # One more for the text.
        for worker in workers:
            os.kill(worker.pid, number)

    callbacks = [After(2, signal_workers), signal_after(7, number)]
    train_on_ranks(*short_run(data, "run", "data.workers=2", "train.steps=20"), callbacks=callbacks)
    assert saved_steps("run") == [5, 7]


def test_a_signal_during_validation_does_not_wait_for_its_end(data):
    class DuringValidation(Callback):
        def on_validation_batch_start(self, trainer, *details):
            os.kill(os.getpid(), signal.SIGTERM)

    words = short_run(data, "run", f"data.val={data}", "train.val_every=2", "train.steps=3")
    train_on_ranks(*words, callbacks=[DuringValidation()])
    assert saved_steps("run") == [2] and not any("val_loss" in line for line in metrics("run"))
    train_on_ranks(*words)
    assert [line["step"] for line in metrics("run") if "val_loss" in line] == [2, 3]


@pytest.mark.parametrize("way", ["SIGINT", "SIGTERM", "cancel"])
def test_a_lone_rank_saves_the_step_that_it_is_stopped_in(data, way):
    words = ["train", *short_run(data, "run", "train.steps=100000", "checkpoint.every=0")]
    with Started(*words) as job:
        job.wait_for(lambda: lines_of("run"))
        if way == "cancel":
            running = vlmkit("jobs", "status", "run", "--json").json()
            assert (running["state"], running["steps"]) == ("running", 100000) and running["seconds_left"] > 100
            vlmkit(*words).refused("another job is writing")
            assert "stopped" in vlmkit("jobs", "cancel", "run").out
        else:
            os.kill(job.pid, signal.Signals[way])
        outcome = job.finish()
    last = lines_of("run")[-1]
    assert (outcome.status, outcome.err) == (1, "") and f"step_{last['step']}" in outcome.out
    assert saved_steps("run") == [last["step"]]
    status = vlmkit("jobs", "status", "run", "--json").json()
    assert (status["state"], status["step"], status["loss"]) == ("stopped", last["step"], last["loss"])
    assert "Stopped by SIG" in vlmkit("jobs", "logs", "run").out
