"""What a step costs beside its products, on CPU: activations, long rows, the loop, saving and starting.

python -m benchmarks.overheads [activations] [rows] [loop] [start]
"""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from lightning.pytorch import Callback

import vlmkit
from benchmarks.speed.chats import write_chats
from benchmarks.speed.run_transformers import Collator, load_model
from benchmarks.speed.run_vlmkit import words
from benchmarks.speed.trial import Trial
from benchmarks.speed.work import MODELS, SMALL, trial_of
from tests.support.commands import make_job
from tests.support.measuring import on_grid
from tests.support.ranks import run_alone
from tests.support.resources import LiveBytes
from vlmkit.engine.engine import Engine
from vlmkit.engine.optimizer import ShardedAdamW
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.verification.measure import training_data


def activation_bytes(step: Callable[[], Any]) -> int:
    """The most tensor memory that a second forward and backward pass adds, once gradients exist."""
    with LiveBytes() as live:
        step()
        live.peak = live.now
        step()
        return live.peak - live.now


def with_engine[T](keys: list[str], measure: Callable[[Engine, list[Any]], T]) -> T:
    job = make_job(*keys)

    def run(grid: Any) -> T:
        engine = Engine(job, grid, starting_weights(job), StepFunctions())
        engine.prepare_training()
        return measure(engine, next(iter(training_data(job).train_dataloader())).micro_batches)

    return on_grid(job, run)[0]


def _trial(folder: Path, model: str) -> Trial:
    return run_alone(lambda: trial_of(model, SMALL, folder, 4))  # This process forks, so it must not compute.


def activations(folder: Path) -> None:
    """Four copies of one sample, so that the peer has no padding."""
    for model in (name for name, work in MODELS.items() if work == SMALL):
        trial, copies = _trial(folder, model), folder / "copies.jsonl"
        line = Path(trial.data).read_text().splitlines(keepends=True)[2]
        copies.write_text(4 * line)

        def of_peer(trial: Trial = trial, line: str = line) -> int:
            peer, batch = load_model(trial).train(), Collator(trial.model)([json.loads(line)] * 4)
            return activation_bytes(lambda: peer(**batch).loss.backward())

        def of_ours(engine: Engine, batches: list[Any]) -> tuple[int, int]:
            return batches[0].token_count, activation_bytes(lambda: engine.accumulate_gradients(batches))

        tokens, ours = with_engine(words(replace(trial, data=str(copies), per_step=4, batch=4)), of_ours)
        theirs = run_alone(of_peer)
        print(f"{model}, {tokens:,} tokens: {ours >> 20} MiB, transformers {theirs >> 20} MiB ({ours / theirs:.2f})")


def rows(folder: Path) -> None:
    """The same samples, in ten rows and in one."""
    data = write_chats(folder / "rows", 36, 1, SMALL.median_characters, SMALL.longest_side)
    keys = [*words(replace(_trial(folder, "qwen3_vl"), data=str(data), per_step=16)), "data.pack=true"]
    keys += ["train.steps=null", "train.epochs=1"]

    def measure(engine: Engine, batches: list[Any]) -> str:
        memory = activation_bytes(
            lambda: engine.accumulate_gradients([max(batches, key=lambda each: each.token_count)])
        )
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            tokens = engine.accumulate_gradients(batches).tokens
            seconds.append(time.perf_counter() - start)
        return f"{tokens:,} tokens in {len(batches)}, {median(seconds) / tokens * 1e3:.2f} ms each, {memory >> 20} MiB"

    for length in (1024, 10240):
        print(f"rows of {length:,}: {with_engine([*keys, f'data.seq_length={length}'], measure)}")


def loop(folder: Path) -> None:
    """Six steps, with a save in the background after the fourth."""
    trial, work, ends = replace(_trial(folder, "qwen3_vl"), batch=4, steps=6), [0.0], []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            work[0] += time.perf_counter() - start
            return result

        return call

    class Clock(Callback):
        def on_train_batch_end(self, *details: Any) -> None:
            ends.append((time.perf_counter(), work[0]))

    def train() -> list[tuple[float, float]]:
        with (
            mock.patch.object(Engine, "accumulate_gradients", timed(Engine.accumulate_gradients)),
            mock.patch.object(ShardedAdamW, "step", timed(ShardedAdamW.step)),
        ):
            vlmkit.train(vlmkit.compose(*words(trial), "checkpoint.every=4"), callbacks=[Clock()])
        return ends

    steps = [(end - start, after - before) for (start, before), (end, after) in itertools.pairwise(run_alone(train))]
    whole, inside = map(sum, zip(*steps[:3], strict=True))
    print(f"outside the passes and the optimizer: {1 - inside / whole:.1%} of steps of {whole / 3:.2f} s")
    print(f"a background save stalls training for {steps[3][0] - steps[3][1]:.2f} s")


def start(folder: Path) -> None:
    """The first start also writes and indexes the demo images."""

    def seconds_until(mark: str, *command: str) -> float:
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            next(line for line in process.stdout or () if line.startswith(mark.encode()))
            seconds = time.perf_counter() - began
            process.communicate()
        return seconds

    train = ("-m", "vlmkit", "train", "recipe=llama4_omni_8b", "scale=tiny")
    for number in range(4):
        imports = seconds_until("done", "-uc", "import torch, lightning.pytorch, megatron.core; print('done')")
        ours = seconds_until("step 1/", *train, f"run.dir={folder}/start_{number}")
        print(f"start {number + 1}: first step after {ours:.1f} s, imports {imports:.1f} s ({ours / imports:.2f})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (activations, rows, loop, start)}
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["VLMKIT_CACHE"] = f"{temporary}/cache"
        for name in sys.argv[1:] or parts:
            parts[name](Path(temporary))
