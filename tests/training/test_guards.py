import json
import math
import os
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from tests.support.commands import train_on_ranks, vlmkit
from tests.support.runs import (
    assert_same_tensors,
    lines_of,
    saved_steps,
    saved_tensors,
    short_run,
    signal_after,
    untimed,
)
from vlmkit.engine.steps import Loss, StepFunctions


class Poison(Callback):
    """Spoils the first micro-batch of step 2 on the last rank, and notes its samples."""

    def __init__(self, kind):
        self.kind, self.armed = kind, False

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.armed = trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1
        if self.armed:
            Path("spoiled.json").write_text(json.dumps(batch.sources[: batch.micro_batches[0].sample_count]))

    def forward_step(self, model, batch):
        output, armed, self.armed = model(batch), self.armed, False
        if armed and self.kind == "loss":  # Its gradient stays finite.
            return Loss(output.total + math.inf)
        if armed:
            output.total.register_hook(lambda gradient: gradient * math.nan)
        return output


@pytest.mark.parametrize(("kind", "layout"), [("loss", "parallel.pp=2"), ("gradient", "launcher.devices=2")])
def test_a_step_that_is_not_finite_on_one_rank_changes_nothing_on_any(data, kind, layout):
    poison = Poison(kind)
    functions, keys = StepFunctions(forward_step=poison.forward_step), (layout, "train.steps=4", "checkpoint.keep=4")
    lines = train_on_ranks(
        *short_run(data, "run", *keys, "checkpoint.every=1"), functions=functions, callbacks=[poison]
    )
    assert [line.get("skipped_update", False) for line in lines] == [False, True, False, False]
    assert lines[1]["loss" if kind == "loss" else "grad_norm"] is None
    assert_same_tensors(saved_tensors("run", 2), saved_tensors("run", 1))

    named = {
        os.path.realpath(line.strip()) for line in Path("run/logs/skipped_updates.log").read_text().splitlines()[1:]
    }
    spoiled = {os.path.realpath(name) for name in json.loads(Path("spoiled.json").read_text())}
    assert named == spoiled if kind == "loss" else named > spoiled and len(named) == lines[1]["samples"]

    # Adam has now counted one step fewer than the run, which a resume must know.
    train_on_ranks(*short_run(data, "broken", *keys), functions=functions, callbacks=[poison, signal_after(3)])
    assert untimed(train_on_ranks(*short_run(data, "broken", *keys), functions=functions)) == untimed(lines)
    assert_same_tensors(saved_tensors("broken"), saved_tensors("run"))


def test_a_run_that_stays_not_finite_ends_and_names_its_samples(data):
    outcome = vlmkit("train", *short_run(data, "run", "optim.lr=1e30", "train.max_skipped_updates=2"))
    assert outcome.status == 1 and "Traceback" not in outcome.err
    assert outcome.out.count("Its update is skipped") == 2
    assert "3 in a row" in outcome.err and "chats.jsonl:" in outcome.err
    skipped = [line.get("skipped_update", False) for line in lines_of("run")]
    assert skipped[-4:] == [False, True, True, True] and 10 not in saved_steps("run")
    status = vlmkit("jobs", "status", "run", "--json")
    assert status.status == 1 and "3 in a row" in json.loads(status.out)["error"]
