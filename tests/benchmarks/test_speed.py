"""The benchmark's turns, guards and statistics."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from scipy.stats import quantile_test

from benchmarks.speed import table
from benchmarks.speed.contenders import Contender, Run
from benchmarks.speed.race import CONFIDENCE, Lead, Race, Rules
from benchmarks.speed.trial import Step, Trial
from tests.support.runs import wait_for

RULES = Rules(most_pairs=3, loss_tolerance=1e-4)


@pytest.fixture
def trial(tmp_path):
    return Trial("sound", str(tmp_path / "order"), str(tmp_path), "full", [], {}, False, 64, steps=99, per_step=8)


@pytest.fixture
def contender(tmp_path):
    started = Contender("ours", "tests.support.stand_in_trainer", sys.executable, tmp_path / "log")
    yield started
    started.stop()


def test_trainers_take_turns_and_those_that_wait_are_stopped_with_their_workers(trial, contender, tmp_path):
    processes = []

    def between_turns():
        processes[:] = [
            psutil.Process(int(pid)) for file in tmp_path.glob("*/pids") for pid in file.read_text().split()
        ]
        return wait_for(lambda: [each.status() for each in processes] == [psutil.STATUS_STOPPED] * 6, seconds=60)

    race = Race(RULES).run([(contender, replace(trial, batch=batch)) for batch in (1, 2, 3)], between_turns)
    assert Path("order").read_text() == "213 312 213 312 213".replace(" ", "") and len(race.matmul_rates) == 3
    wait_for(lambda: not any(Path(f"/proc/{each.pid}/exe").exists() for each in processes), seconds=60)


def test_on_a_gpu_each_takes_all_its_steps_before_the_next(trial, contender):
    race = Race(RULES).run([(contender, replace(trial, on_gpu=True, batch=batch)) for batch in (1, 2)], lambda: 1.0)
    assert Path("order").read_text() == "1111122222" and len(race.seconds(race.runs[1])) == len(race.matmul_rates)


def test_a_peer_that_does_other_work_or_fails_is_void(trial, contender):
    faults = {
        "other loss": "its first loss is 2.00100, not 2.00000",
        "more": "trains 10 parameters, not 9",
        "killed": "was killed",
        "raises": "MemoryError: no room",
        "sound": None,
    }
    race = Race(RULES).run([(contender, replace(trial, model=fault)) for fault in ("sound", *faults)], lambda: 1.0)
    assert [run.void for run in race.runs] == [None, *faults.values()]
    assert ["lead" in row for row in table.full_rows("model", race)] == [True, False, False, False, False, True]


def test_a_trainer_that_cannot_be_imported_voids_the_row(trial, contender, tmp_path):
    missing = Contender("missing", "no_such_module", sys.executable, tmp_path / "log")
    race = Race(RULES).run([(missing, trial), (contender, trial)])
    missing.stop()
    assert [run.void for run in race.runs] == ["does not start", "missing has no result to compare with"]


@pytest.mark.parametrize("count", range(5, 26))
def test_the_interval_is_scipys(count):
    ratios = [1 + number * 29 % count for number in range(count)]
    assert Lead.of(ratios)[1:] == tuple(quantile_test(ratios).confidence_interval(CONFIDENCE))


def test_a_lead_is_settled_once_enough_pairs_agree():
    assert Lead.of([2.0] * 4) == (2.0, 0, math.inf)
    close = [1.92, 1.96, 2.0, 2.04, 2.08]
    cases = (close[:4], close, [*close, 3.0], [*close, 3.0, 2.0, 1.0])
    assert [Lead.of(ratios).is_settled for ratios in cases] == [False, True, False, True]


def test_a_pair_adds_up_its_epochs_and_leaves_out_the_warm_up(trial):
    def run(name, *seconds):
        return Run(name, replace(trial, epochs=3), None, [Step(each, 0, seconds[-1], 2.0, 9, 100) for each in seconds])

    runs = [run("ours", 50, 50, 4, 1, 1, 1, 1, 1, 6, 2, 2), run("peer", 1, 1, 4, 4, 4, 4, 4, 4, 5, 5, 5)]
    row = table.short_row("model", Race(RULES, runs, [1.0] * 3), ["peer", "absent"])
    assert row == "| model | full, 3 epochs | 50 |  | 2.00 |  | 0.40 | 3 |"
