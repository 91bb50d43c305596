"""`make test-gpu`: run the cases on one card, within a time limit, and end with a table whatever became of them."""

import argparse
import importlib.util
import os
import sys
import tempfile

from tests.acceptance.runner import as_table, run_cases
from vlmkit.base.hardware import visible_gpus

SECONDS = 8 * 60 - 10  # The rest is for starting and ending.


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse the cases on the CPU, at small sizes")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose titles have this text")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time limit")
    arguments = parser.parse_args()
    if not (arguments.cpu or visible_gpus()):
        parser.error("nvidia-smi shows no GPU; ARGS=--cpu rehearses the cases without one")
    has_te = not arguments.cpu and importlib.util.find_spec("transformer_engine")
    with tempfile.TemporaryDirectory(prefix="vlmkit-acceptance-") as folder:
        os.environ.update(VLMKIT_CACHE=folder, HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", NVIDIA_TF32_OVERRIDE="0")
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # As in a rank.
        settings = ("cpu" if arguments.cpu else "cuda", ["torch", "te"] if has_te else ["torch"], folder)
        machine, rows = run_cases("tests.acceptance.cases", *settings, arguments.only, arguments.seconds)
    if not rows:
        parser.error(f"no case has {arguments.only!r} in its title; leave --only out to see them all")
    print(f"\n{machine}\n\n{as_table(rows)}")
    return 0 if all(row.result == "pass" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
