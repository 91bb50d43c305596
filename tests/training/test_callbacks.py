"""Lightning's own callbacks, from a recipe and from a script."""

import csv
import json
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, callbacks

import vlmkit
from tests.support.commands import make_job, metrics, train_on_ranks
from tests.support.commands import vlmkit as command
from tests.support.ranks import run_alone
from tests.support.runs import lines_of, saved_steps, short_run, signal_after, write_samples
from vlmkit.config.schema import Config
from vlmkit.training import callback_states
from vlmkit.training.added_callbacks import check_recipe_callbacks, recipe_callbacks

OWN = "lightning.pytorch.callbacks"
# No loss falls by 100, so only the first validation is an improvement, and the fourth uses up the patience.
RECIPE = f"""
defaults: [demo, _self_]
callbacks:
  stop: {{_target_: {OWN}.EarlyStopping, monitor: val_loss, patience: 3, min_delta: 100}}
"""


@pytest.fixture
def validated(data, tmp_path):
    val = write_samples(tmp_path / "val", count=2)
    return short_run(data, "run", f"data.val={val}", "eval.generate=false", "eval.samples=0", "train.val_every=2")


def validated_steps():
    return [line["step"] for line in metrics("run") if "val_loss" in line]


@pytest.mark.parametrize(
    "first_launch",
    [
        "saves, then validates",
        pytest.param("is stopped before it validates", marks=pytest.mark.exhaustive),
        pytest.param("saves in the background", marks=pytest.mark.exhaustive),
    ],
)
def test_a_recipes_early_stopping_stops_two_ranks_saves_and_keeps_its_patience(first_launch, validated):
    class NoteEnd(Callback):
        def on_train_end(self, trainer, module):
            Path(f"end_{trainer.global_rank}").write_text(str(trainer.global_step))

    Path("stopping.yaml").write_text(RECIPE)
    words = ["recipe=stopping.yaml", *validated[1:], "launcher.devices=2", "train.steps=20", "checkpoint.every=0"]
    if first_launch == "saves, then validates":
        train_on_ranks(*words, "train.steps=4")
    elif first_launch == "is stopped before it validates":
        train_on_ranks(*words, callbacks=[signal_after(4)])
    else:
        train_on_ranks(*words, "checkpoint.every=4", callbacks=[signal_after(5)])
        Path("run/checkpoints/step_5").rename("lost")
    assert saved_steps("run") == [4]
    train_on_ranks(*words, callbacks=[NoteEnd()])
    assert validated_steps() == [2, 4, 6, 8] and saved_steps("run") == [4, 8]
    assert [Path(f"end_{rank}").read_text() for rank in (0, 1)] == ["8", "8"]


@pytest.mark.exhaustive
def test_a_recipes_callbacks_reach_ranks_that_the_command_starts(validated):
    Path("stopping.yaml").write_text(RECIPE)
    more = ("launcher.devices=2", "train.steps=20", f"callbacks.time._target_={OWN}.Timer")
    outcome = command("train", "recipe=stopping.yaml", *validated[1:], *more, "callbacks.time.duration.days=1")
    assert outcome.status == 0 and "A callback ended the run at step 8 of 20" in outcome.out, outcome
    assert saved_steps("run") == [5, 8]  # A rehearsal saves every five steps.


def test_callback_metrics_has_each_figure_exactly_and_monitors_log_at_the_same_steps(validated):
    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            module.log("twice", 2.0 * trainer.global_step)
            self.on_validation_end(trainer, module)

        def on_validation_end(self, trainer, module):
            with Path("seen.jsonl").open("a") as stream:
                print(json.dumps({name: each.item() for name, each in trainer.callback_metrics.items()}), file=stream)

    keys = (f"callbacks.rate._target_={OWN}.LearningRateMonitor", "callbacks.rate.log_momentum=true")
    keys += (f"callbacks.device._target_={OWN}.DeviceStatsMonitor", "optim.warmup=8")
    keys += ("loggers.table._target_=lightning.pytorch.loggers.CSVLogger",)
    for steps in (2, 4):
        train_on_ranks(*validated, *keys, f"train.steps={steps}", callbacks=[Watch()])

    seen = [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]
    assert len(seen) == 6 and all(line.items() <= each.items() for line, each in zip(metrics("run"), seen, strict=True))
    tables = [csv.DictReader(path.read_text().splitlines()) for path in Path("run").glob("*/version_*/metrics.csv")]
    rows = [row for table in tables for row in table]

    def column(name):
        return {int(row["step"]): float(row[name]) for row in rows if row[name]}

    assert column("lr-ShardedAdamW/pg1") == {line["step"]: line["lr"] for line in lines_of("run")}
    assert column("lr-ShardedAdamW/pg1-momentum") == dict.fromkeys((1, 2, 3, 4), 0.9)
    assert column("twice") == {1: 2, 2: 4, 3: 6, 4: 8}
    assert column("DeviceStatsMonitor.on_train_batch_end/cpu_vm_percent").keys() == {1, 2, 3, 4}


def test_a_scripts_timer_counts_the_time_of_earlier_launches(data):
    def train(steps, timer):
        def run():
            result = vlmkit.train(vlmkit.compose(*short_run(data, "run", f"train.steps={steps}")), callbacks=[timer])
            return result["step"]

        return run_alone(run)

    spent = callbacks.Timer()
    spent.load_state_dict({"time_elapsed": {"train": 7200}})
    assert train(9, callbacks.Timer({"seconds": 0})) == 0
    assert train(2, spent) == 2
    assert train(9, callbacks.Timer({"hours": 1})) == 3 and saved_steps("run") == [2, 3]


def test_tensors_in_a_state_pass_through_strict_json(tmp_path):
    class Keeper(Callback):
        def state_dict(self):
            return {"best": torch.tensor(-math.inf), "more": [torch.tensor([[0.1, 3]], dtype=torch.float64), 2]}

    saved = json.loads(callback_states.to_json([Keeper(), Callback()]), parse_constant=pytest.fail)
    found = callback_states.restored(tmp_path, saved)
    torch.testing.assert_close(found, {Keeper().state_key: Keeper().state_dict()}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("entry", "phrase"),
    [
        ("{_target_: OWN.ModelCheckpoint}", "checkpoint.every"),
        ("{_target_: OWN.StochasticWeightAveraging}", "optim.schedule"),
        ("{_target_: OWN.GradientAccumulationScheduler}", "train.global_batch"),
        ("{_target_: mine.Saver}", "checkpoint.every"),
        ("{_target_: OWN.Timer, duration: soon}", "DD:HH:MM:SS"),
        ("{_target_: OWN.Timer, interval: epoch}", "one epoch"),
        ("{_target_: OWN.LearningRateMonitor, logging_interval: epoch}", "one epoch"),
        ("{_target_: OWN.EarlyStopping, monitor: loss, check_on_train_epoch_end: true}", "train.val_every"),
        ("{_target_: pathlib.Path}", "not a subclass of Callback"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_with_the_way_out(entry, phrase):
    Path("mine.py").write_text(f"from {OWN} import ModelCheckpoint\nclass Saver(ModelCheckpoint): ...\n")
    Path("bad.yaml").write_text(
        f"defaults: [demo, _self_]\ncallbacks: {{off_: null, bad: {entry.replace('OWN', OWN)}}}"
    )
    config = make_job("recipe=bad.yaml").config
    with pytest.raises(vlmkit.InputError, match=f"^callbacks.bad.*{phrase}"):
        recipe_callbacks(config)
    if "OWN" in entry:  # As before a Slurm job is queued.
        with pytest.raises(vlmkit.InputError, match=phrase):
            check_recipe_callbacks(config, build=True)


def test_each_of_lightnings_callbacks_is_known_to_work_or_refused():
    def is_refused(name):
        try:
            check_recipe_callbacks(Config(callbacks={"one": {"_target_": f"{OWN}.{name}"}}))
        except vlmkit.InputError:
            return True
        return False

    working = {"Callback", "LambdaCallback", "EarlyStopping", "LearningRateMonitor", "Timer", "DeviceStatsMonitor"}
    assert {name for name in callbacks.__all__ if not is_refused(name)} == working


def test_early_stopping_with_no_validation_is_refused(data):
    keys = (f"callbacks.stop._target_={OWN}.EarlyStopping", "callbacks.stop.monitor=loss")
    command("train", *short_run(data, "run", *keys)).refused("EarlyStopping", "data.val=FILE")
