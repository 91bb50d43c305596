"""python -m benchmarks.speed [--models NAME ...] [--modes MODE ...] [--repeats N] [--swift PYTHON]"""

import argparse
import contextlib
import importlib.util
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
from benchmarks.speed.trial import WARM_UP_STEPS, Trial
from benchmarks.speed.work import CPU, GPU, MODES, Work, trial_of

_LOG = Path("build/bench.log")


def matmul_rate(on_gpu: bool) -> float:
    """FLOP/s of a large square product, in the run's precision."""
    side, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if on_gpu else (2048, {})
    left, right, product = (torch.randn(side, side, **options) for _ in range(3))
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        torch.mm(left, right, out=product)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / median(seconds)


def best_setting(contender: Contender, trial: Trial, attentions: list[str], tolerance: float) -> dict[str, int | str]:
    """Double the batch for as long as that is faster, then try the other attention settings."""
    if contender.name == "vlmkit" and not trial.on_gpu:  # A step is about one row, as packing would make it.
        return {"batch": trial.per_step}
    losses = []

    def seconds(setting: dict[str, int | str]) -> float:
        result = contender.run(replace(trial, steps=WARM_UP_STEPS + 1, **setting))
        losses.append(result.first_loss)
        changed = not math.isclose(result.first_loss, losses[0], rel_tol=tolerance)  # As padded images do in mllama.
        fault = result.error or (changed and "changes the loss")
        taken = math.inf if fault else table.timed_seconds(result)
        print(f"  {contender.name} {setting}: {fault or f'{taken:.2f} s'}", file=sys.stderr)
        return taken

    best: dict[str, int | str] = {"batch": 1, "attention": "sdpa"}
    least = seconds(best)
    while (
        int(best["batch"]) < trial.per_step
        and (taken := seconds(larger := best | {"batch": 2 * best["batch"]})) < least
    ):
        best, least = larger, taken
    for other in (best | {"attention": attention} for attention in attentions):
        if (taken := seconds(other)) < least:
            best, least = other, taken
    return best


def measure(work: Work, model: str, contenders: list[Contender], folder: Path, options: argparse.Namespace) -> None:
    flash = ["flash_attention_2"] * (work.on_gpu and importlib.util.find_spec("flash_attn") is not None)
    settings = []
    for mode in options.modes:
        trial = trial_of(work, folder, model, mode)
        if not settings or work.on_gpu:  # There, memory bounds the batch, and each mode leaves another amount.
            settings = [
                best_setting(each, trial, ["eager", *flash] * (each.name != "vlmkit"), work.loss_tolerance)
                for each in contenders
            ]
        entries = [
            table.Entry(each.name, replace(trial, **own)) for each, own in zip(contenders, settings, strict=True)
        ]
        rates = []
        for _ in range(options.repeats):
            for contender, entry in zip(contenders, entries, strict=True):
                rates.append(matmul_rate(work.on_gpu))
                entry.results.append(contender.run(entry.trial))
        print(f"  matmul rate: {median(rates) / 1e9:,.0f} GFLOP/s", file=sys.stderr)
        print("\n".join(table.rows(model, entries, median(rates), work.loss_tolerance)), flush=True)


def main() -> None:
    work = GPU if torch.cuda.is_available() else CPU
    parser = argparse.ArgumentParser("make bench", description="vlmkit and its peers in turn, on the same work.")
    parser.add_argument("--models", nargs="+", choices=CPU.models + GPU.models, default=work.models)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--swift", metavar="PYTHON", help="the interpreter of an environment with ms-swift")
    options = parser.parse_args()
    _LOG.parent.mkdir(exist_ok=True)
    _LOG.write_text("")
    programs = [("vlmkit", "run_vlmkit", sys.executable), ("transformers", "run_transformers", sys.executable)]
    programs += [("ms-swift", "run_swift", str(Path(options.swift).absolute()))] if options.swift else []
    where = f"{torch.cuda.get_device_name()}, bf16" if work.on_gpu else f"{torch.get_num_threads()} CPU cores, fp32"
    print(f"{where}. The trainers' own output is in {_LOG}.\n\n{table.HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        os.environ.update(
            {name: f"{folder}/{name}" for name in ("VLMKIT_CACHE", "MODELSCOPE_CACHE", "HF_DATASETS_CACHE")}
        )
        contenders = [Contender(*program, _LOG) for program in programs]
        for contender in contenders:
            running.callback(contender.stop)
        for model in options.models:
            measure(work, model, contenders, Path(folder), options)


if __name__ == "__main__":
    main()
