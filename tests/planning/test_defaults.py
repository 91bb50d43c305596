"""What vlmkit chooses where there is no recipe, and what it says of a run that would waste its time."""

from pathlib import Path

import pytest
import yaml

import vlmkit as api
from tests.support.commands import make_job, step_metrics, vlmkit
from tests.support.ranks import run_alone
from tests.support.runs import write_samples
from tests.support.samples import chat, write_jsonl
from vlmkit.job.job import Task
from vlmkit.planning import devices

CPU = "launcher.accelerator=cpu"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("defaults"), 600)


@pytest.fixture
def one_line(checkpoint, data):
    return (f"model.pretrained={checkpoint('smolvlm')}", f"data.train={data}", CPU)


def resolved(*words):
    outcome = vlmkit("train", "--dry-run", *words)
    assert outcome.status == 0, outcome.err
    return yaml.safe_load(outcome.out)


def test_a_model_and_a_file_are_enough_and_a_resume_keeps_the_choices(checkpoint, tmp_path):
    data = write_samples(tmp_path / "data", 6)
    words = (f"model.pretrained={checkpoint('smolvlm')}", f"data.train={data}", CPU, "peft=lora")
    outcome, run = vlmkit("train", *words, "data.max_image_tokens=16"), Path("runs", checkpoint("smolvlm").name)
    assert outcome.status == 0, outcome.err
    config, steps = yaml.safe_load((run / "config.yaml").read_text()), len(step_metrics(run))
    assert (config["freeze"]["vision"], config["optim"]["lr"], config["train"]["epochs"]) == (True, 1e-3, 3)
    assert {"optim.lr", "train.global_batch", "data.seq_length"} <= set(config["chosen"]) and not config["choose"]
    for phrase in ("optim.lr=0.001", "of training", f"learns little in {steps} steps; add samples", "epoch 3"):
        assert phrase in outcome.out

    config["data"]["seq_length"] = 192  # As if another version's rules had chosen it.
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert resolved(*words)["data"]["seq_length"] == 192
    full = resolved(*words[:-1])  # The same folder, and another kind of run.
    assert (full["optim"]["lr"], full["freeze"]["vision"]) == (1e-4, False)
    assert make_job(*words, f"data.val={data}", task=Task.EVAL).config.data.max_image_tokens == 16


def test_full_tuning_takes_a_tenth_of_the_rate_and_trains_the_tower(one_line):
    lora, full = resolved(*one_line, "peft=lora"), resolved(*one_line)
    assert (lora["optim"]["lr"], lora["freeze"]["vision"], lora["freeze"]["projector"]) == (1e-3, True, True)
    assert (full["optim"]["lr"], full["freeze"]["vision"], full["freeze"]["projector"]) == (1e-4, False, False)


def test_typed_keys_and_presets_win(one_line):
    config = resolved(*one_line, "peft=lora", "freeze=none", "optim.lr=3e-4", "train.steps=7", "data.seq_length=200")
    assert (config["freeze"]["vision"], config["optim"]["lr"], config["data"]["seq_length"]) == (False, 3e-4, 200)
    assert (config["train"]["steps"], config["train"]["epochs"]) == (7, None)
    assert not {"freeze.vision", "optim.lr", "train.epochs", "data.seq_length"} & set(config["chosen"])


@pytest.mark.parametrize("more", ["data.pack=true", "data.pack=false", "launcher.devices=2"])
def test_the_batch_leaves_a_small_file_a_hundred_steps_or_so(more, one_line):
    config = resolved(*one_line, more)
    per_epoch = vlmkit("data", "check", *one_line, more, "--json").json()["splits"]["train"]["steps_per_epoch"]
    assert 100 <= per_epoch * config["train"]["epochs"] <= 200


def test_a_recipe_keeps_its_batch_unless_that_is_left_to_vlmkit(one_line):
    words = ("recipe=qwen3_vl_2b", *one_line, "data.seq_length=128", "data.min_pixels=null")
    assert resolved(*words)["train"]["global_batch"] == 128
    config = resolved(*words, "train.global_batch=auto")
    assert config["train"]["global_batch"] < 8 and config["chosen"] == ["train.global_batch"]


def test_each_command_goes_without_a_recipe(one_line, chats):
    chosen = resolved(*one_line)["data"]["seq_length"]
    assert vlmkit("plan", *one_line, "--json").json()["assumed"]["row_tokens"] == chosen
    assert vlmkit("eval", *one_line, f"data.val={chats}", "--json").json()["samples"] == 11
    assert vlmkit("verify", one_line[0], CPU, "peft=lora", "--json").json()["passed"]
    assert resolved(*one_line, "scale=tiny")["model"]["pretrained"] is None
    assert run_alone(lambda: api.compose(*one_line).data.seq_length) == chosen


def test_a_model_from_a_run_folder_does_not_take_that_runs_name(checkpoint, data):
    Path("runs").mkdir()
    Path("runs/first").symlink_to(checkpoint("smolvlm"))
    Path("runs", checkpoint("smolvlm").name).symlink_to(checkpoint("smolvlm"))
    name = resolved("model.pretrained=runs/first", f"data.train={data}", CPU)["name"]
    assert name == f"{checkpoint('smolvlm').name}-tuned"


@pytest.mark.parametrize(
    ("idle", "busy", "why"),
    [
        ("recipe=qwen3_vl_2b model.router_loss=0.1", "recipe=qwen3_vl_30b_a3b", "the model has no experts"),
        ("recipe=demo freeze=vision optim.vision_lr=1e-5", "freeze=none", "the tower is frozen"),
        ("recipe=demo optim.schedule=constant optim.min_lr=0", "optim.schedule=linear", "optim.schedule=constant"),
        ("recipe=demo data.max_skipped=0.1", "data.on_error=skip", "no sample is skipped"),
        ("recipe=demo peft=lora freeze=vision freeze.except_patterns=[*pos_embed*]", "peft=none", "it names nothing"),
        ("recipe=demo parallel.sp=true", "parallel.tp=2", "it works within tensor parallelism"),
    ],
)
def test_a_typed_key_with_no_effect_says_so(idle, busy, why):
    words, key = [*idle.split(), "scale=tiny", CPU, "launcher.devices=null"], idle.split()[-1].partition("=")[0]
    assert f"Warning: {key} has no effect, as {why}" in vlmkit("train", "--dry-run", *words).err
    others = [word for word in words if word.partition("=")[0] != busy.partition("=")[0]]
    outcome = vlmkit("train", "--dry-run", *others, busy)
    assert outcome.status == 0 and "no effect" not in outcome.err


def test_without_packing_the_fit_check_takes_the_samples_own_lengths(checkpoint, monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: 4 << 30)
    data = write_jsonl(Path("chats.jsonl"), [chat("q", "a")] * 4)
    words = ("recipe=qwen3_vl_2b", f"model.pretrained={checkpoint('qwen3_vl')}", f"data.train={data}", CPU)
    words += ("data.seq_length=2000000", "train.recompute=none")
    vlmkit("train", "--dry-run", *words).refused("rows of 2,000,000 tokens")
    assert resolved(*words, "data.pack=false")["plan"]["row_tokens"] < 64
