import json
import random
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from tests.support.commands import metrics, train_on_ranks, vlmkit
from tests.support.runs import (
    SAMPLES,
    assert_follows,
    assert_same_tensors,
    saved_steps,
    saved_tensors,
    short_run,
    signal_after,
    untimed,
    write_samples,
)
from tests.support.samples import chat
from vlmkit.engine.steps import StepFunctions


class Sources(Callback):
    """Appends each step's samples to a file."""

    def __init__(self, path):
        self.path = path

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with self.path.open("a") as stream:
            stream.write("".join(f"{trainer.global_step + 1} {name.rpartition(':')[2]}\n" for name in batch.sources))

    def read(self):
        return sorted(tuple(map(int, line.split())) for line in self.path.read_text().splitlines())


def add_noise(chunk):
    """Each generator that a user's code may draw from changes the loss."""

    def noisy(module, inputs, output):
        return output + 0.1 * (torch.randn_like(output) + random.random() * np.random.rand() * output)

    chunk.language_model.embedding.register_forward_hook(noisy)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.exhaustive)])
def test_a_run_resumed_in_mid_epoch_ends_bit_for_bit_as_the_unbroken_one(data, precision):
    keys = ("train.steps=9", "train.val_every=3", f"train.precision={precision}")
    keys += (f"data.val={write_samples(data.parent / 'val', count=4)}",)
    functions = StepFunctions(model_transform=add_noise)
    train_on_ranks(*short_run(data, "whole", *keys), functions=functions)
    for workers, stop in ((2, [signal_after(2)]), (0, [signal_after(6)]), (1, [])):
        train_on_ranks(
            *short_run(data, "broken", *keys, f"data.workers={workers}"), functions=functions, callbacks=stop
        )
        assert saved_steps("broken")[-1] == (stop[0].step if stop else 9)
    assert untimed(metrics("broken")) == untimed(metrics("whole"))  # With step 6's validation, which the stop put off.
    assert_same_tensors(saved_tensors("broken"), saved_tensors("whole"))


def test_a_run_saved_on_two_ranks_sees_each_sample_once_on_one_rank_and_on_four(data, tmp_path):
    whole, first = Sources(tmp_path / "whole.txt"), Sources(tmp_path / "first.txt")
    expected = train_on_ranks(*short_run(data, "whole", "train.epochs=1", "launcher.devices=2"), callbacks=[whole])
    assert len(expected) > 4
    train_on_ranks(*short_run(data, "2", "train.epochs=1", "launcher.devices=2"), callbacks=[first, signal_after(2)])
    for ranks in (1, 4):
        shutil.copytree("2", str(ranks))
        seen = Sources(shutil.copy(first.path, tmp_path / f"{ranks}.txt"))
        words = short_run(data, ranks, "train.epochs=1", f"launcher.devices={ranks}")
        assert_follows(train_on_ranks(*words, callbacks=[seen]), expected)
        assert sorted(line for _, line in seen.read()) == list(range(1, SAMPLES + 1))
        assert seen.read() == whole.read()


def test_other_settings_under_an_old_run_folder_are_refused_with_the_difference(data, tmp_path):
    words = ["train", *short_run(data, "run", "train.steps=2")]
    assert vlmkit(*words).status == 0
    before = {name: (tmp_path / "run" / name).read_text() for name in ("config.yaml", "metrics.jsonl")}
    words.append("train.steps=4")
    vlmkit(*words, "model.architecture.text_config.rms_norm_eps=0.01").refused("rms_norm_eps: was", "now 0.01")
    vlmkit(*words, "freeze=vision").refused("freeze.vision: was false, now true")
    vlmkit(*words, "train.global_batch=8").refused("train.global_batch: was 4, now 8")
    with data.open("a") as stream:
        stream.write(json.dumps(chat("One more?", "Yes.")) + "\n")
    vlmkit(*words).refused(f"was {SAMPLES}, now {SAMPLES + 1}", "another run.dir")
    assert before == {name: (tmp_path / "run" / name).read_text() for name in before}
    assert saved_steps("run") == [2]


def test_a_run_folder_has_its_documented_files_and_its_config_repeats_the_run(data, tmp_path):
    run = tmp_path / "run $HOME"
    words = ["train", *short_run(data, run, "train.steps=3", f"data.val={data}")]
    assert vlmkit(*words).status == 0
    names = {"config.yaml", "manifest.json", "metrics.jsonl", "checkpoints", "logs", "processor", "tensorboard"}
    assert {path.name for path in run.iterdir()} == {*names, "samples.json", "roster.npz", "scores"}
    assert list(tmp_path.glob("run*")) == [run]
    assert list(run.glob("tensorboard/events.out.tfevents.*")) and (run / "logs/rank_0.log").exists()
    manifest = json.loads((run / "manifest.json").read_text())
    assert (manifest["format"], manifest["steps"]) == (1, 3)
    assert torch.__version__.startswith(manifest["packages"]["torch"])
    *steps, validation = metrics(run)
    keys = {"step", "loss", "grad_norm", "lr", "samples", "tokens", "supervised_tokens"}
    assert [line["step"] for line in steps] == [1, 2, 3]
    assert all(set(line) == keys | {"step_seconds", "tokens_per_second", "tflops", "mfu"} for line in steps)
    assert (validation["step"], validation["val_samples"]) == (3, SAMPLES) and "loss" not in validation

    assert "is finished, at step 3" in vlmkit(*words).out
    assert vlmkit("train", f"recipe={run / 'config.yaml'}", "run.dir=again").status == 0
    assert untimed(metrics("again")) == untimed(metrics(run))

    for name in ("checkpoints/step_3/state.json", "logs/job.json", "manifest.json"):
        content = (run / name).read_text()
        (run / name).write_text(json.dumps(json.loads(content) | {"format": 2}))
        vlmkit(*words).refused(name, "newer vlmkit")
        (run / name).write_text(content)


def test_a_folder_of_someone_elses_files_is_not_taken_for_a_run(data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    (tmp_path / "logs").mkdir()
    vlmkit("train", *short_run(data, tmp_path)).refused("did not write")
    assert (tmp_path / "config.yaml").read_text() == "mine: true\n"
    vlmkit("train", *short_run(data, tmp_path / "config.yaml" / "run")).refused("cannot be written")


def test_a_failure_in_validation_loses_no_training_and_a_rerun_deletes_no_checkpoint(data, tmp_path):
    class FailsToValidate(Callback):
        def on_validation_start(self, trainer, module):
            raise MemoryError

    words = short_run(data, "run", "train.steps=3", "checkpoint.every=1", "checkpoint.keep=3", f"data.val={data}")
    words.append("eval.generate=false")
    with pytest.raises(pytest.fail.Exception, match="MemoryError"):
        train_on_ranks(*words, callbacks=[FailsToValidate()])
    assert saved_steps("run") == [1, 2, 3]
    assert "is finished" in vlmkit("train", *words, "checkpoint.keep=1").out
    assert (metrics("run")[-1]["step"], metrics("run")[-1]["val_samples"]) == (3, SAMPLES)
    assert saved_steps("run") == [1, 2, 3]
