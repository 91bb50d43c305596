"""Beside other programs OpenMP's threads sleep between operations, and the results keep their bits."""

import os
import subprocess
import sys

import pytest

from vlmkit.parallel import busy_cores

# libgomp cannot be used after a fork, and the tests' own has one thread.
SCRIPT = """
import os, pathlib, queue, re, time, torch
from vlmkit.parallel import busy_cores

def threads():
    return len(os.listdir("/proc/self/task"))

def sleeps(worker):
    "How often it gives up its core, over operations with a little Python between them."
    count = lambda: int(re.search(r"\\nvoluntary_ctxt_switches:\\s+(\\d+)", worker.read_text())[1])
    before = count()
    for _ in range(60):
        values.sum(), sum(range(3000))
    return count() - before

def others_take(cores, until):
    looks.put(cores)
    while not until():
        time.sleep(0.01)
    return sleeps(worker), values.sum().item(), torch.get_num_threads()

alone, values = set(os.listdir("/proc/self/task")), torch.randn(1 << 17)
values.sum()
(worker,) = (pathlib.Path("/proc/self/task", each, "status") for each in set(os.listdir("/proc/self/task")) - alone)
looks = queue.Queue()
busy_cores._cores_taken = lambda *_: iter(looks.get, None)
with busy_cores.yielding_cores():
    usual = threads()
    quiet = others_take(0.1, looks.empty)
    busy = others_take(0.7, lambda: threads() == usual + 2)
    again = others_take(0.0, lambda: threads() == usual)
    looks.put(None)
assert quiet[1:] == busy[1:] == again[1:], (quiet, busy, again)
assert busy[0] > max(quiet[0], again[0]), (quiet, busy, again)
print(quiet, busy, again)
"""


def test_threads_sleep_only_while_others_want_the_cores():
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        pytest.skip("needs two cores")
    variables = {key: value for key, value in os.environ.items() if "OMP_" not in key} | {"OMP_NUM_THREADS": "2"}
    script = f"import os; os.sched_setaffinity(0, {cores})\n{SCRIPT}"
    subprocess.run([sys.executable, "-c", script], env=variables, check=True, timeout=300)


def test_the_work_of_others_is_counted_and_our_own_is_not(monkeypatch, tmp_path):
    (stat := tmp_path / "stat").write_text("cpu 9 9 9 9\ncpu0 100 50 50 900 7\ncpu1 300 0 0 800 7\ncpu2 999 0 0 0 0\n")
    monkeypatch.setattr(busy_cores, "Path", lambda _: stat)
    monkeypatch.setattr(busy_cores.time, "process_time", lambda: 2.0)
    assert busy_cores._seconds_of_others({0, 1}) == 500 / os.sysconf("SC_CLK_TCK") - 2
