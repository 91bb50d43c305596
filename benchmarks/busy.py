"""The demo's speed beside other programs, over its speed alone. Run it on a machine that is otherwise quiet.

python -m benchmarks.busy                                    # about 30 seconds for each setting
python -m benchmarks.busy as-is OMP_WAIT_POLICY=passive      # each setting is variables, with commas between
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from vlmkit.runs.run import Run

_OPENMPS_OWN = "GOMP_SPINCOUNT=300000"  # Its default, which vlmkit leaves alone when it is spelled out.
_NEIGHBOURS = {
    "a torch program": (
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512))\n"
        "print(flush=True)\n"
        "while True: model(torch.randn(256, 512)).sum().backward()"
    ),
    "a busy thread": "print(flush=True)\nwhile True: pass",
}
_PHASES = (None, *_NEIGHBOURS, None)


@contextlib.contextmanager
def running(*words: str, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_steps(run: Run, trainer: subprocess.Popen[bytes], count: int, seconds: float = 0) -> list[dict]:
    """Return the steps that end from now on, once there are so many and the time is up."""

    def steps() -> list[dict]:
        return [line for line in run.read_metrics() if "loss" in line]

    before = len(steps())
    time.sleep(seconds)
    while len(found := steps()[before:]) < count:
        if trainer.poll() is not None:
            sys.exit("the demo ended early")
        time.sleep(0.25)
    return found


def speeds(setting: str, neighbours: dict[str, subprocess.Popen[bytes]], seconds: float) -> Iterator[float]:
    """Yield the tokens a second in each phase, after a second in which it sets in."""
    variables = dict(each.split("=", 1) for each in setting.split(",") if setting != "as-is")
    keys = ("recipe=demo", "train.steps=5000", "train.val_every=0", "checkpoint.every=0", "train.compile=false")
    with (
        tempfile.TemporaryDirectory() as folder,
        running("-m", "vlmkit", "train", *keys, f"run.dir={folder}/run", **variables) as trainer,
    ):
        run = Run(Path(folder, "run"))
        wait_for_steps(run, trainer, 3)
        for name in _PHASES:
            if name:
                neighbours[name].send_signal(signal.SIGCONT)
            wait_for_steps(run, trainer, 1, seconds=1)
            steps = wait_for_steps(run, trainer, 1, seconds)
            if name:
                neighbours[name].send_signal(signal.SIGSTOP)
            yield sum(step["tokens"] for step in steps) / sum(step["step_seconds"] for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=["as-is", _OPENMPS_OWN, "OMP_NUM_THREADS=1"])
    parser.add_argument("--seconds", type=float, default=3.5, help="of each phase")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        neighbours = {name: stack.enter_context(running("-c", code)) for name, code in _NEIGHBOURS.items()}
        for process in reversed(neighbours.values()):
            process.stdout.readline()
            process.send_signal(signal.SIGSTOP)
        heads = ["Setting", "Alone, before and after", *(f"Beside {name}" for name in neighbours)]
        print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
        for setting in arguments.settings:
            before, *beside, after = speeds(setting, neighbours, arguments.seconds)
            shares = " | ".join(f"{speed:,.0f} ({2 * speed / (before + after):.2f})" for speed in beside)
            print(f"| {setting} | {before:,.0f}, {after:,.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
