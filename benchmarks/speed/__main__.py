"""python -m benchmarks.speed --help"""

import argparse
import contextlib
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed import table
from benchmarks.speed.contenders import Contender
from benchmarks.speed.race import FEWEST_PAIRS, Race, Rules
from benchmarks.speed.settings import KEYS, best_trial
from benchmarks.speed.work import MODELS, MODES, Work, trial_of

_MODULES = {"vlmkit": "run_vlmkit", "transformers": "run_transformers", "ms-swift": "run_swift", "TRL": "run_trl"}


def matmul_rate(on_gpu: bool, by_cpu_time: bool) -> float:
    """FLOP/s of a large square product, in the run's precision."""
    side, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if on_gpu else (2048, {})
    square, clock = torch.rand(side, side, **options), time.process_time if by_cpu_time else time.perf_counter
    other, product, seconds = square.clone(), square.clone(), []
    for _ in range(5):
        start = clock()
        torch.mm(square, other, out=product)[0, 0].item()
        seconds.append(clock() - start)
    return 2 * side**3 / median(seconds)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench", description="vlmkit and its peers in turn, on the same work.")
    usual = [name for name, work in MODELS.items() if work.on_gpu == torch.cuda.is_available()]
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=usual)
    add("--modes", nargs="+", choices=MODES, help="in place of each model's own")
    add("--pairs", type=int, default=15, help="the most for a row (%(default)s)")
    add("--minutes", type=float, default=math.inf, help=f"for all rows, though each takes {FEWEST_PAIRS} pairs")
    add("--samples", type=int, choices=(2, 4), help="in a step, in place of each model's own, for a rehearsal")
    add("--search", nargs="*", choices=KEYS, help="find these of the peers' settings again, or all")
    add("--cpu-time", action="store_true", help="compare CPU seconds on one thread, as a busy machine allows")
    add("--swift", metavar="PYTHON", type=Path, help="the interpreter of an environment with ms-swift")
    add("--trl", metavar="PYTHON", type=Path, help="the same, with TRL")
    add("--out", type=Path, default=Path("build/bench.jsonl"), help="for the full rows (%(default)s)")
    options = parser.parse_args()
    if options.pairs < 1:
        parser.error("--pairs must be 1 or more")
    if options.samples and options.search is not None:
        parser.error("--search needs whole steps; leave out --samples")
    options.search = KEYS if options.search == [] else options.search or ()
    return options


def measure(
    model: str, work: Work, contenders: list[Contender], folder: Path, options: argparse.Namespace, deadline: float
) -> Race:
    work = replace(work, per_step=options.samples or work.per_step)
    trial = trial_of(model, work, folder, options.pairs)
    rules = Rules(options.pairs, work.loss_tolerance, options.cpu_time, deadline)
    # On a GPU, memory bounds the batch, and each mode leaves another amount.
    row = f"{torch.cuda.get_device_name()}, {model}, {work.mode}" if work.on_gpu else f"CPU, {model}"
    entries = [(each, best_trial(each, trial, row, options.search, rules)) for each in contenders]
    return Race(rules).run(entries, lambda: matmul_rate(work.on_gpu, options.cpu_time))


def main() -> None:
    options = parse_options()
    end, log = time.monotonic() + 60 * options.minutes, options.out.with_suffix(".log")
    if options.cpu_time:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    own = {"ms-swift": options.swift, "TRL": options.trl}
    pythons = dict.fromkeys(_MODULES, sys.executable) | {
        name: path and str(path.absolute()) for name, path in own.items()
    }
    rows = [
        (model, replace(MODELS[model], mode=mode), ["vlmkit", *filter(pythons.get, MODELS[model].peers)])
        for model in options.models
        for mode in options.modes or [MODELS[model].mode]
    ]
    _, *peers = names = list(dict.fromkeys(name for *_, trainers in rows for name in trainers))
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    where = f"{torch.cuda.get_device_name()}, bf16" if rows[0][1].on_gpu else f"{torch.get_num_threads()} threads, fp32"
    print(f"{where}. The full rows go to {options.out}, and the trainers' own output to {log}.\n")
    print(table.header(peers), flush=True)
    with tempfile.TemporaryDirectory() as folder, options.out.open("w") as out, contextlib.ExitStack() as running:
        os.environ.update({name: f"{folder}/{name}" for name in ("MODELSCOPE_CACHE", "HF_DATASETS_CACHE")})
        contenders = {name: Contender(name, f"benchmarks.speed.{_MODULES[name]}", pythons[name], log) for name in names}
        for contender in contenders.values():
            running.callback(contender.stop)
        for place, (model, work, trainers) in enumerate(rows):
            share = len(trainers) / sum(len(each) for *_, each in rows[place:])
            deadline = share * end + (1 - share) * time.monotonic()
            race = measure(model, work, [contenders[name] for name in trainers], Path(folder), options, deadline)
            print(*map(json.dumps, table.full_rows(model, race)), sep="\n", file=out, flush=True)
            print(table.short_row(model, race, peers), flush=True)


if __name__ == "__main__":
    main()
