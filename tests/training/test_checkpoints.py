import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from tests.support.commands import metrics, step_metrics, train_on_ranks, vlmkit
from tests.support.ranks import run_alone
from tests.support.runs import (
    After,
    Started,
    assert_same_tensors,
    saved_steps,
    saved_tensors,
    short_run,
    untimed,
    write_samples,
)
from vlmkit.parallel.cpu import adapted_megatron
from vlmkit.runs import checkpoint_files
from vlmkit.training import strategy
from vlmkit.training.module import VisionLanguageModule
from vlmkit.weights import checkpoint as saving

KEYS = ("train.steps=6", "checkpoint.every=2")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    """A finished run that waited for each save, and kept them all."""
    folder = tmp_path_factory.mktemp("whole") / "run"
    train_on_ranks(*short_run(data, folder, *KEYS, "checkpoint.keep=3", "checkpoint.async_save=false"))
    return folder


def assert_ends_as(folder, whole):
    assert untimed(step_metrics(folder)) == untimed(step_metrics(whole))
    assert_same_tensors(saved_tensors(folder), saved_tensors(whole))


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(data, whole, monkeypatch):
    go, write = threading.Event(), saving._write_tensors

    def held(*arguments):
        assert go.wait(120)
        write(*arguments)

    def release():
        assert saved_steps("run") == []
        go.set()

    monkeypatch.setattr(saving, "_write_tensors", held)
    train_on_ranks(*short_run(data, "run", *KEYS, "checkpoint.keep=3"), callbacks=[After(3, release)])
    assert_same_tensors(saved_tensors("run", 2), saved_tensors(whole, 2))


def test_with_no_room_for_a_copy_the_save_is_waited_for(data, monkeypatch):
    monkeypatch.setattr(strategy, "host_memory", lambda: 1 << 20)
    monkeypatch.setattr(strategy, "host_copy", None)
    train_on_ranks(*short_run(data, "run", *KEYS))
    assert saved_steps("run") == [4, 6]


@pytest.mark.parametrize(
    ("module", "name", "kept"),
    [(saving, "checksum", [2]), (checkpoint_files, "flush_to_disk", [2]), (shutil, "rmtree", [4])],
    ids=["tensors written", "state written", "old one going"],
)
def test_a_kill_in_the_middle_of_a_save_leaves_a_whole_checkpoint(data, whole, module, name, kept):
    def plant():
        real = getattr(module, name)

        def killing(path, **options):
            if f"step_{2 if name == 'rmtree' else 4}" in str(path):
                os.kill(os.getpid(), signal.SIGKILL)
            return real(path, **options)

        setattr(module, name, killing)

    words = ["train", *short_run(data, "run", *KEYS, "checkpoint.keep=1")]
    with Started(*words, before=plant) as job:
        assert job.finish().status == -signal.SIGKILL
    assert saved_steps("run") == kept
    assert "it was killed" in vlmkit("jobs", "status", "run").out
    with Path("run/metrics.jsonl").open("a") as stream:
        stream.write('{"step": 5, "lo')
    assert vlmkit(*words).status == 0
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_6"]
    assert_ends_as("run", whole)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_bit),
        ("__0_0.distcp", lambda path: os.truncate(path, 1000)),
        (".metadata", Path.unlink),
        ("state.json", lambda path: os.truncate(path, 0)),
        ("state.json", lambda path: path.write_text(path.read_text().replace('"updates": 6', '"updates": 7'))),
    ],
    ids=["flipped bit", "cut tensors", "no index", "empty state", "changed state"],
)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(data, whole, name, harm):
    shutil.copytree(whole, "run")
    harm(Path("run/checkpoints/step_6", name))
    outcome = vlmkit("train", *short_run(data, "run", *KEYS))
    assert outcome.status == 0 and f"step_6 is damaged: {name}" in outcome.out and "Using step 4" in outcome.out
    assert Path("run/checkpoints/step_6.damaged").is_dir()
    assert_ends_as("run", whole)


def test_damage_is_found_in_any_ranks_share_and_by_eval_and_never_means_a_fresh_start(data, whole, capfd):
    shutil.copytree(whole, "run")
    flip_a_bit(Path("run/checkpoints/step_6/__0_0.distcp"))
    words = short_run(data, "run", *KEYS, f"data.val={data}", "eval.generate=false")
    assert vlmkit("eval", *words, "--json").json()["weights"].endswith("step_4")
    vlmkit("train", *words, "model.pretrained=run", "run.dir=new").refused("step_6 is damaged")
    shutil.copytree("run", "shared")
    train_on_ranks(*words, "run.dir=shared", "launcher.devices=2")
    assert Path("shared/checkpoints/step_6.damaged").is_dir()
    for step in (2, 4):
        flip_a_bit(Path(f"run/checkpoints/step_{step}/.metadata"))
    vlmkit("train", *words).refused("step_2 is damaged", "No checkpoint is sound")
    assert saved_steps("run") == [2, 4, 6]


@pytest.mark.parametrize("background", ["true", "false"])
def test_a_full_disk_is_a_clear_error_and_leaves_the_last_good_checkpoint(data, whole, background):
    size = sum(path.stat().st_size for path in (whole / "checkpoints/step_2").iterdir())
    words = ["train", *short_run(data, "disk/run", *KEYS, "checkpoint.keep=1", f"checkpoint.async_save={background}")]
    Path("disk").mkdir()

    def on_a_small_disk():
        try:
            os.unshare(os.CLONE_NEWNS)  # The mount is this process's alone, and goes with it.
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size * 3 // 2}", "tmpfs", "disk"], check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        full = vlmkit(*words)
        left = [path.name for path in Path("disk/run/checkpoints").iterdir()]
        subprocess.run(["mount", "-o", f"remount,size={size * 3}", "disk"], check=True)
        assert vlmkit(*words).status == 0
        assert_ends_as("disk/run", whole)
        return full, left

    if (found := run_alone(on_a_small_disk)) is None:
        pytest.skip("mounting a small disk needs root")
    full, left = found
    assert full.status == 1 and "No space left on device" in full.err and "Traceback" not in full.err
    assert left == ["step_2"]


def test_keep_best_keeps_the_lowest_validation_loss_through_a_resume(data, monkeypatch):
    losses, real = {1: 5.0, 2: 4.0, 3: 1.0, 4: 3.0, 5: 2.0, 6: 2.5}, VisionLanguageModule.validation_results
    monkeypatch.setattr(
        VisionLanguageModule, "validation_results", lambda self: real(self) | {"loss": losses[self.global_step]}
    )
    val = write_samples(Path("val").absolute(), count=3)
    words = short_run(data, "run", *KEYS, "train.val_every=1", "checkpoint.keep=1", "checkpoint.keep_best=true")
    vlmkit("train", *words).refused("checkpoint.keep_best", "data.val")
    train_on_ranks(*words, f"data.val={val}", "train.steps=4", "launcher.devices=2")
    assert saved_steps("run") == [3, 4]
    train_on_ranks(*words, f"data.val={val}")
    assert saved_steps("run") == [3, 6]
    assert {line["step"]: line["val_loss"] for line in metrics("run") if "val_loss" in line} == losses


def test_megatrons_own_loader_opens_a_checkpoint(whole):
    def load():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with adapted_megatron():
            loaded = dist_checkpointing.load_plain_tensors(str(whole / "checkpoints/step_6"))
        assert_same_tensors({key: each for key, each in loaded.items() if torch.is_tensor(each)}, saved_tensors(whole))

    run_alone(load)
