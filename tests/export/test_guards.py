"""An export appears whole and checked, from the checkpoint that was asked for, and costs no other folder."""

import errno
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.commands import metrics, train_on_ranks, vlmkit
from tests.support.exports import export, json_in, tensors_in
from tests.support.ranks import run_alone
from tests.support.runs import Started, saved_tensors, short_run
from tests.support.samples import chat, write_jsonl
from vlmkit.base.errors import InputError
from vlmkit.cli.main import main
from vlmkit.export import run as exporting
from vlmkit.export import weights
from vlmkit.export.request import Destination

QUICK = ("--skip-logits", "--shard-gb", "0.0005")
rarely = pytest.mark.exhaustive


@pytest.fixture
def run(small_run):
    """Its config still names the folder that it was copied from."""
    return Path(shutil.copytree(small_run, "run"))


def assert_is_step(folder, run, step):
    expected = saved_tensors(run, step)["language_model.decoder.final_layernorm.weight"]
    assert torch.equal(tensors_in(folder)["model.language_model.norm.weight"], expected)
    assert json_in(folder, "vlmkit_export.json")["step"] == step


def names():
    return sorted(path.name for path in Path().iterdir())


def contents(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def after_the_first_shard(action):
    def save(file, tensors, save_tensors=weights.save_tensors):
        save_tensors(file, tensors)
        if "-00001-" in file.name:
            action(file)

    return mock.patch.object(weights, "save_tensors", save).start


def flip_last_byte(file):
    *head, last = file.read_bytes()
    file.write_bytes(bytes([*head, last ^ 1]))


def earlier_export(path):
    destination = Destination(Path(path).absolute(), False, {})
    with destination.workspace() as workspace:
        (written := workspace / "export").mkdir()
        (written / "old.safetensors").write_text("old")
        destination.commit(written, {})


def test_best_is_the_checkpoint_of_the_lowest_validation_loss_and_replaces_an_export_when_asked(run):
    losses = {2: 3.0, 3: 0.5, 4: 1.0, 6: 2.0}
    write_jsonl(run / "metrics.jsonl", [{"step": step, "val_loss": loss} for step, loss in losses.items()])
    earlier_export("out")
    assert "step 3 validated better but is not saved" in export(run, "out", "--step", "best", "--overwrite", *QUICK)
    assert_is_step("out", run, 4)
    assert not Path("out/old.safetensors").exists() and names() == ["out", "run"]
    assert max(file.stat().st_size for file in Path("out").glob("*.safetensors")) < 510_000
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1


def test_a_damaged_checkpoint_is_passed_over_unless_it_was_asked_for(run):
    flip_last_byte(next(run.glob("checkpoints/step_6/*.distcp")))
    vlmkit("export", run, "out", "--step", 6).refused("run/checkpoints/step_6 is damaged", "--step 2 or 4")
    assert "step_6 is damaged" in export(run, "out", *QUICK)
    assert_is_step("out", run, 4)


def test_bad_requests_are_refused(run):
    vlmkit("export", "nowhere", "out").refused("is not a run folder")
    vlmkit("export", run, "out", "--step", "last").refused("no checkpoint of step last", "2, 4, 6 or best")
    vlmkit("export", run, "out", "--shard-gb", "nan").refused("--shard-gb nan")
    vlmkit("export", run, "out", "--dtype", "int8").refused("--dtype")
    vlmkit("export", run, "out", "--adapter").refused("needs a run with peft=lora")
    vlmkit("export", run, run / "checkpoints/step_9").refused("among the run's checkpoints")
    assert names() == ["run"]


@pytest.mark.parametrize(
    ("out", "overwrite", "phrase"),
    [
        ("earlier", False, "add --overwrite"),
        ("added_to", True, "holds .git/HEAD, which no export wrote"),
        ("photos", True, "is not an export"),
        ("photos/a.jpg", True, "is a file"),
        ("runs", True, "would replace the run"),
        ("runs/a", True, "would replace the run"),
        (".", True, "would replace the run"),
    ],
)
def test_only_an_earlier_export_is_replaced_and_only_when_asked(out, overwrite, phrase):
    earlier_export("earlier")
    earlier_export("added_to")
    for file in map(Path, ("added_to/.git/HEAD", "photos/a.jpg", "runs/a/config.yaml")):
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    with pytest.raises(InputError, match=phrase):
        Destination(Path(out).resolve(), overwrite, {Path("runs/a"): "the run"}).check()


def test_a_folder_that_fills_during_the_export_is_kept():
    Path("out").mkdir()
    (destination := Destination(Path("out").absolute(), True, {})).check()
    with destination.workspace() as first, destination.workspace() as second, pytest.raises(InputError):
        assert first.exists()  # The second export took it for a live one.
        Path("out/notes.txt").write_text("mine")
        destination.commit(second, {})
    assert contents() == {"out": False, "out/notes.txt": b"mine"}


def other_epsilon(*arguments, model_config=exporting.model_config):
    config = model_config(*arguments)
    return config | {"text_config": config["text_config"] | {"rms_norm_eps": 1e-3}}


FAULTS = {
    "full disk": (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)), "cannot write"),
    "no room": (mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000)).start, "make room"),
    "Ctrl-C": (after_the_first_shard(lambda _: os.kill(os.getpid(), signal.SIGINT)), "Stopped"),
    "SIGTERM": (after_the_first_shard(lambda _: os.kill(os.getpid(), signal.SIGTERM)), "Stopped"),
    "wrong byte": (after_the_first_shard(flip_last_byte), "does not read back"),
    "wrong config": (mock.patch.object(exporting, "model_config", other_epsilon).start, "logits differ"),
}


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=rarely if name in ("no room", "Ctrl-C") else ()) for name in FAULTS]
)
def test_a_fault_leaves_the_earlier_export_and_nothing_else(fault, small_run):
    earlier_export("out")
    before, (inject, phrase) = contents(), FAULTS[fault]
    outcome = vlmkit("export", small_run, "out", "--overwrite", "--shard-gb", 0.0005, before=inject)
    assert outcome.status == 1 and phrase in outcome.err and "Traceback" not in outcome.err, outcome
    assert contents() == before


@rarely
def test_the_next_export_clears_what_a_killed_one_left(small_run):
    kill = after_the_first_shard(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with Started("export", small_run, "out", *QUICK, before=kill) as killed:
        killed.finish()
    assert [name[:13] for name in names()] == [".out.partial-"]
    export(small_run, "out", *QUICK)
    assert names() == ["out"]


@pytest.mark.parametrize("same_disk", [True, pytest.param(False, marks=rarely)])
def test_a_live_run_prunes_the_checkpoint_that_is_being_read(same_disk, run, small_run):
    def before():
        after_the_first_shard(lambda _: shutil.rmtree(run / "checkpoints/step_2"))()
        if not same_disk:
            mock.patch("os.link", side_effect=OSError(errno.EXDEV, "Invalid cross-device link")).start()

    outcome = vlmkit("export", run, "out", "--step", 2, *QUICK, before=before)
    assert not (run / "checkpoints/step_2").exists()
    if same_disk:
        assert_is_step("out", small_run, 2)
    else:
        assert outcome.status == 1 and "the run deleted" in outcome.err and names() == ["run"]


@rarely
def test_values_that_float16_cannot_hold_are_refused(tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("a", "b")])
    train_on_ranks(*short_run(data, "run", "train.steps=1", "optim.warmup=0", "optim.lr=1e6"))
    assert len(metrics("run")) == 1
    vlmkit("export", "run", "out", "--dtype", "fp16").refused("too large for torch.float16")


@rarely
def test_memory_is_bounded_by_a_shard_and_logits_are_skipped_where_the_model_does_not_fit(tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("a", "b")])
    sizes = {"text_config.hidden_size": 1024, "vision_config.out_hidden_size": 1024}
    sizes |= {"text_config.intermediate_size": 4096, "text_config.num_hidden_layers": 24}
    words = [f"model.overrides.{key}={size}" for key, size in sizes.items()]
    words += ["freeze=projector_only", "train.steps=1", "train.global_batch=1", "train.micro_batch=1"]
    train_on_ranks("recipe=demo", f"data.train={data}", "run.dir=run", *words)

    def growth():
        def kilobytes(name):
            return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(name))

        mock.patch.object(exporting, "host_memory", return_value=2 * 10**9).start()
        Path("/proc/self/clear_refs").write_text("5")
        start = kilobytes("VmRSS")
        assert main(["export", "run", "out", "--shard-gb", "0.1"]) == 0
        return 1024 * (kilobytes("VmHWM") - start)

    used, size = run_alone(growth), json_in("out", "model.safetensors.index.json")["metadata"]["total_size"]
    print(f"{size / 1e6:,.0f} MB of weights took {used / 1e6:,.0f} MB")
    assert size > 1.2e9 and used < 0.35e9
    assert json_in("out", "vlmkit_export.json")["logit_difference"] is None
