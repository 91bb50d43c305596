"""`vlmkit` as each rank of the user's own torchrun. The ranks are forked, and nothing ends one but itself."""

import time
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.commands import vlmkit
from tests.support.ranks import free_port
from tests.support.runs import as_rank, assert_follows, lines_of, short_run, write_samples
from vlmkit.base.process import heartbeat
from vlmkit.engine.engine import Engine


def joined(*words, at_step_2=None, words_of_rank_1=()):
    def plant():
        real, steps = Engine.accumulate_gradients, iter(range(1, 100))

        def accumulate(*arguments):
            if at_step_2 and next(steps) == 2:
                at_step_2(dist.get_rank())
            return real(*arguments)

        Engine.accumulate_gradients = accumulate

    port = free_port()
    with as_rank(0, port, words, plant) as first, as_rank(1, port, [*words, *words_of_rank_1], plant) as second:
        return first.finish(), second.finish()


def test_train_and_eval_join_the_ranks_and_only_the_first_speaks(data, one_rank):
    words = short_run(data, "run", "train.steps=3", f"data.val={write_samples(Path('val'), 5)}")
    first, second = joined("train", *words)
    assert (first.status, second.status, second.out + second.err) == (0, 0, "") and "2 CPU ranks" in first.out
    assert_follows(lines_of("run"), one_rank(3))
    first, second = joined("eval", *words, "--json")
    assert first.json()["loss"] == pytest.approx(vlmkit("eval", *words, "--json").json()["loss"], rel=1e-5)
    assert (second.status, second.out) == (0, "")


def test_one_ranks_crash_ends_the_other_and_is_the_only_error_shown(data):
    first, second = joined("train", *short_run(data, "run"), at_step_2=lambda rank: 1 / (rank - 1))
    assert (first.status, first.err, second.status) == (1, "", 1)
    assert second.err.count("error:") == 1 and "rank 1 failed: ZeroDivisionError" in second.err
    assert "Traceback" in Path("run/logs/rank_1.log").read_text()


def test_a_stalled_rank_ends_the_job_with_each_ranks_stack_in_its_log(data, monkeypatch):
    beat, asked = heartbeat.beat, []
    monkeypatch.setattr(heartbeat, "beat", asked.append)  # On a busy machine, a sound step may be that slow too.

    def stuck_reading_a_disk(rank):
        dist.barrier()
        beat(asked[-1])
        time.sleep(600 * rank)

    outcomes = joined("train", *short_run(data, "run", "train.stall_seconds=4"), at_step_2=stuck_reading_a_disk)
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert "".join(outcome.err for outcome in outcomes).count("no progress for 4 seconds") == 1
    assert "in all_reduce" in Path("run/logs/rank_0.log").read_text()
    assert "in stuck_reading_a_disk" in Path("run/logs/rank_1.log").read_text()


def test_ranks_with_different_commands_are_refused(data):
    outcomes = joined("train", *short_run(data, "run"), words_of_rank_1=["optim.lr=0.5"])
    assert [outcome.status for outcome in outcomes] == [2, 2]
    assert "".join(outcome.err for outcome in outcomes).count("rank 1 has optim.lr=0.5") == 1


def test_a_count_of_devices_that_the_allocation_does_not_have_is_refused(data):
    joined("train", *short_run(data, "run", "launcher.devices=4"))[0].refused("torchrun has started 2")
