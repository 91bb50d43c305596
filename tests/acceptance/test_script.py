"""The acceptance run itself: its cases on the CPU, and its table when a case goes wrong."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.acceptance.runner import as_table, run_cases
from vlmkit.base.hardware import visible_gpus

TROUBLED_CASES = """
import os, time
describe = str.upper
def cases(accelerator, backend):
    return {
        "wrong": lambda: ("error", 2, 1), "nan": lambda: ("error", float("nan"), 1), "raises": lambda: {}["a|b"],
        "crashes": lambda: os._exit(9), "right": lambda: ("error", 0.5, 1), "hangs": lambda: time.sleep(600),
        "late": lambda: ("error", 0, 1),
    }
"""


def acceptance(*words):
    command = [sys.executable, "-m", "tests.acceptance", *words]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if line.startswith("|")][2:]


@pytest.mark.exhaustive
def test_every_case_passes_on_the_cpu():
    done = acceptance("--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [row[-1] for row in cells(done.stdout)] == ["pass"] * 35
    assert done.stdout.lstrip().startswith("A rehearsal on the CPU")


@pytest.mark.exhaustive
def test_the_table_has_a_row_for_each_case_whatever_becomes_of_it(monkeypatch):
    Path("troubled.py").write_text(TROUBLED_CASES)
    monkeypatch.syspath_prepend(Path.cwd())
    machine, rows = run_cases("troubled", "cpu", ["torch"], Path.cwd(), "", seconds=20)
    assert machine == "CPU"
    assert [(row[0], row[2], row[4]) for row in cells(as_table(rows))] == [
        ("wrong", "error 2, limit 1", "FAIL"),
        ("nan", "error nan, limit 1", "FAIL"),
        ("raises", "", "FAIL: KeyError: 'a/b'"),
        ("crashes", "", "FAIL: its process ended with status 9"),
        ("right", "error 0.5, limit 1", "pass"),
        ("hangs", "", "FAIL: the time ran out"),
        ("late", "", "NOT RUN: no time was left"),
    ]


@pytest.mark.skipif(bool(visible_gpus()), reason="there is a GPU")
def test_without_a_gpu_it_says_how_to_rehearse():
    done = acceptance()
    assert done.returncode == 2 and "ARGS=--cpu" in done.stderr
