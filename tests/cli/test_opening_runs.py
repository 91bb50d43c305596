"""Each command opens a run in the same way, and finds it where it is now."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import metrics, step_metrics, vlmkit
from vlmkit.base.errors import InputError
from vlmkit.runs.run import Run

PINNED = Path(__file__).parents[1] / "release/pinned/6eb4e12"
MOVED = Path("new place/run")
DATA = ("data.train=chats/chats.jsonl", "data.val=chats/chats.jsonl")
COMMANDS = {
    "train": ("train", f"recipe={MOVED}/config.yaml", *DATA, "train.steps=4"),
    "eval": ("eval", f"recipe={MOVED}/config.yaml", *DATA, "--json"),
    "export": ("export", MOVED, "out", "--step", "latest", "--skip-logits"),
    "generate": ("generate", MOVED, "--prompt", "q", "--max-new-tokens", "2", "launcher.accelerator=cpu"),
    "report": ("report", MOVED),
    "jobs": ("jobs", "status", MOVED, "--json"),
}


@pytest.fixture(autouse=True)
def moved():
    """A run of three steps, whose config.yaml names another folder."""
    shutil.copytree(PINNED / "runs/dense", MOVED)
    shutil.copytree(PINNED / "chats", "chats")


def succeeds(command):
    outcome = vlmkit(*COMMANDS[command])
    assert outcome.status == 0, outcome.err
    return outcome


def test_training_goes_on_in_the_new_place():
    earlier = metrics(MOVED)
    succeeds("train")
    assert metrics(MOVED)[: len(earlier)] == earlier and step_metrics(MOVED)[-1]["step"] == 4
    assert Run.open(MOVED).step() == 4


def test_eval_reads_the_checkpoint_in_the_new_place():
    assert succeeds("eval").json()["weights"] == str(MOVED.absolute() / "checkpoints/step_3")


def test_export_generate_and_report_read_the_new_place():
    succeeds("export")
    assert Path("out/model.safetensors.index.json").is_file()
    assert succeeds("generate").out == vlmkit("generate", "out", *COMMANDS["generate"][2:]).out != ""
    succeeds("report")
    assert f"{step_metrics(MOVED)[-1]['loss']:.4g}" in (MOVED / "report.html").read_text()


def test_jobs_finds_the_log_in_the_new_place_also_if_slurm_wrote_it(monkeypatch):
    console = Path(succeeds("jobs").json()["log"])
    assert console.is_file() and console.is_relative_to(MOVED.absolute())
    monkeypatch.setenv("PATH", "/nowhere")
    record, slurm = MOVED / "logs/job.json", {"id": "7", "name": "dense", "log": "/old/place/slurm.log"}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"slurm": slurm}))
    console.with_name("slurm.log").write_text("From the queue.\n")
    assert vlmkit("jobs", "logs", MOVED).out.startswith("From the queue.\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_newer_format_is_refused(command):
    (MOVED / "manifest.json").write_text('{"format": 2}')
    vlmkit(*COMMANDS[command]).refused("manifest.json", "newer vlmkit")


def test_a_step_is_the_latest_a_number_or_the_best():
    run = Run.open(MOVED)
    for step in (1, 2):
        run.checkpoint(step).mkdir()
    assert [run.step(wanted) for wanted in (None, "latest", 1, "1", "best")] == [3, 3, 1, 1, 2]
    with pytest.raises(InputError, match="no checkpoint of step 9; use 1, 2, 3 or best"):
        run.step(9)
    assert run.recorded.run.dir == str(MOVED.absolute()) and run.recorded.train.steps == 6
