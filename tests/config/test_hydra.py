"""The habits of Hydra's users."""

import json
import subprocess
import time
from pathlib import Path

import hydra
import pytest
import yaml

from tests.support.commands import vlmkit
from vlmkit.base.errors import InputError
from vlmkit.cli.main import main
from vlmkit.config.compose import compose

SITE = "--config-dir=site"


def composed(*words):
    return compose(words).config


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def printed(*words):
    outcome = vlmkit(*words)
    assert outcome.status == 0, outcome.err
    return list(yaml.safe_load_all(outcome.out))


@pytest.fixture
def site():
    """A folder in Hydra's layout, with groups that vlmkit does not have."""
    write("site/mine.yaml", "defaults: [demo, {optim: slow}, {optional extras: absent}, _self_]\n")
    write("site/optim/slow.yaml", "lr: 1e-5\nclip: 0.5\n")
    write("site/optim/fast.yaml", "lr: 1e-2\n")
    write("site/freeze/tower.yaml", "vision: true\n")
    write("site/loggers/table.yaml", "table: {_target_: a.Table}\n")
    write("site/loggers/board.yaml", "board: {_target_: a.Board}\n")
    write(
        "site/experiment/short.yaml",
        "# @package _global_\ndefaults:\n- override /optim: fast\n- override /freeze: tower\ntrain: {steps: 5}\n",
    )


def test_plus_adds_a_key_and_two_add_or_replace_it():
    config = composed("recipe=demo", "+launcher.env.A=1", "++launcher.env.B=2", "++train.steps=9", "+data.val=v.jsonl")
    assert (config.launcher.env, config.train.steps, config.data.val) == ({"A": "1", "B": "2"}, 9, "v.jsonl")


def test_plus_adds_a_value_for_interpolations_to_read():
    config = composed("recipe=demo", "optim.lr=${rate}", "run.dir=runs/at_${rate}", "+rate=0.5")
    assert (config.optim.lr, config.run.dir) == (0.5, "runs/at_0.5")


def test_a_tilde_takes_out_a_key_an_entry_or_a_preset():
    write("mine.yaml", "defaults: [qwen3_vl_8b, {peft: lora}]\nloggers: {a: {x: 1, y: 2}, b: {x: 1}}\n")
    kept = composed("recipe=mine")
    assert (kept.data.max_pixels, kept.parallel.tp, kept.peft.method) == (1048576, 2, "lora")
    config = composed("recipe=mine", "~data.max_pixels", "~parallel.tp=2", "~loggers.b", "~loggers.a.y", "~peft")
    assert (config.data.max_pixels, config.parallel.tp, config.peft.method) == (None, 1, "none")
    assert config.loggers == {"a": {"x": 1}}
    assert composed("recipe=mine", "~loggers.a", "+loggers.a={z:3}").loggers["a"] == {"z": 3}
    for word, length in (("~train.steps", (None, 1)), ("~train.epochs", (400, None))):
        train = composed("recipe=demo", word).train
        assert (train.steps, train.epochs) == length


def test_an_interpolation_reads_the_final_value_in_a_recipe_and_on_the_command_line():
    write("mine.yaml", "defaults: [demo]\noptim:\n  vision_lr: ${optim.lr}\n")
    words = ("optim.projector_lr=${.vision_lr}", "run.dir=runs/${name}_${train.seed}", "optim.lr=0.25", "train.seed=3")
    command = compose(["recipe=mine", *words])
    optim = command.config.optim
    assert (optim.vision_lr, optim.projector_lr, command.config.run.dir) == (0.25, 0.25, "runs/mine_3")
    assert command.typed["run.dir"] == "runs/mine_3"


def test_the_environment_is_read_in_a_recipe_and_on_the_command_line(monkeypatch):
    monkeypatch.setenv("STEPS", "12")
    monkeypatch.setenv("DATA", "/my data")
    write("mine.yaml", "defaults: [demo]\ntrain:\n  steps: ${oc.env:STEPS}\n  seed: ${oc.env:VLMKIT_NOT_SET,5}\n")
    config = composed("recipe=mine", "data.train=${oc.env:DATA}/a.jsonl", "train.val_every=${oc.env:STEPS}")
    assert (config.train.steps, config.train.seed, config.train.val_every) == (12, 5, 12)
    assert config.data.train == "/my data/a.jsonl"


def test_text_stays_as_typed_if_it_names_no_key_or_does_name_a_file():
    Path("${name}").mkdir()
    config = composed("recipe=demo", "run.dir=${name}", "launcher.env.A=${HOME}", "launcher.setup=['echo ${name}']")
    assert (config.run.dir, config.launcher.env["A"]) == ("${name}", "${HOME}")
    assert config.launcher.setup == ["echo ${name}"]
    assert composed("recipe=demo", r"data.caption_prompt=\${name} ${name}").data.caption_prompt == "${name} demo"


@pytest.mark.usefixtures("site")
def test_override_in_a_defaults_list_replaces_an_earlier_choice():
    write("top.yaml", "defaults:\n- mine\n- override optim: fast\n- override /model: qwen3_vl_2b\n")
    config = composed(SITE, "recipe=top")
    assert (config.optim.lr, config.optim.clip) == (1e-2, 1.0)  # Nothing is left of `slow`.
    assert config.model == composed("recipe=qwen3_vl_2b").model
    write("plain.yaml", "defaults:\n- fashion_mnist\n- override peft: null\n")
    assert [composed(f"recipe={name}").peft.method for name in ("fashion_mnist", "plain")] == ["lora", "none"]


def test_self_says_whether_a_files_own_keys_win():
    write("first.yaml", "defaults: [_self_, demo]\ntrain: {steps: 7, seed: 1}\n")
    train = composed("recipe=first").train
    assert (train.steps, train.seed) == (400, 1)


@pytest.mark.usefixtures("site")
def test_groups_of_ones_own_are_picked_added_and_taken_out():
    def optim(*words):
        config = composed(SITE, "recipe=mine", *words)
        return config.optim.lr, config.optim.clip

    assert [optim(), optim("optim=fast"), optim("~optim")] == [(1e-5, 0.5), (1e-2, 1.0), (2e-3, 1.0)]
    assert list(composed(SITE, "recipe=demo", "+loggers=[table,board]").loggers) == ["table", "board"]
    short = composed(SITE, "recipe=mine", "+experiment=short")
    assert (short.train.steps, short.optim.lr, short.freeze.vision) == (5, 1e-2, True)
    assert not composed(SITE, "freeze=none", "recipe=mine", "+experiment=short").freeze.vision
    assert composed("recipe=site/mine.yaml", "optim=fast").optim.lr == 1e-2  # A recipe's folder is searched too.
    with pytest.raises(InputError, match=r"use \+optim=fast"):
        composed(SITE, "recipe=demo", "optim=fast")


@pytest.mark.usefixtures("site")
def test_config_dir_serves_recipes_and_presets():
    (config,) = printed("train", "--dry-run", "--config-dir", "site", "--config-name", "mine", "freeze=tower")
    assert (config["name"], config["optim"]["lr"], config["freeze"]["vision"]) == ("mine", 1e-5, True)
    vlmkit("train", "--dry-run", "recipe=demo", "freeze=tower").refused("freeze=tower is not known")


@pytest.mark.parametrize("command", ["train", "eval", "plan"])
def test_cfg_job_prints_the_composed_config_and_runs_nothing(command):
    words = (command, "recipe=llama4_maverick", "optim.vision_lr=${optim.lr}", "optim.lr=0.5", "--cfg", "job")
    (config,) = printed(*words)
    assert (config["name"], config["optim"]["vision_lr"]) == ("llama4_maverick", "${optim.lr}")
    (optim,) = printed(*words, "--resolve", "--package", "optim")
    assert optim["vision_lr"] == 0.5 and not Path("runs").exists()
    write("again.yaml", yaml.safe_dump(config))
    assert composed("recipe=again") == composed(*words[1:-2])


@pytest.mark.usefixtures("site")
def test_multirun_sweeps_keys_presets_and_groups():
    words = ("train", "-m", "--dry-run", "-cd", "site", "recipe=mine", "launcher.accelerator=cpu")
    runs = printed(*words, "optim=glob(*)", "freeze=none,tower", "optim.vision_lr=${optim.lr}")
    assert {Path(run["run"]["dir"]).name: (run["optim"]["vision_lr"], run["freeze"]["vision"]) for run in runs} == {
        "optim=fast+freeze=none": (1e-2, False),
        "optim=fast+freeze=tower": (1e-2, True),
        "optim=slow+freeze=none": (1e-5, False),
        "optim=slow+freeze=tower": (1e-5, True),
    }


@pytest.mark.parametrize("section", ["loggers.mine", "callbacks.stop", "objective"])
def test_a_target_and_its_arguments_compose_in_each_section(section):
    def entry(*words):
        name, _, inner = section.partition(".")
        mapping = getattr(composed(*words), name)
        return mapping[inner] if inner else mapping

    typed = (f"{section}._target_=a.B", f"{section}.patience=2")
    assert entry("recipe=demo", *typed) == {"_target_": "a.B", "patience": 2}
    write("mine.yaml", vlmkit("train", "recipe=demo", *typed, "--cfg", "job").out)
    assert entry("recipe=mine", f"{section}.mode=max") == {"_target_": "a.B", "patience": 2, "mode": "max"}
    assert not entry("recipe=mine", f"{section}=null" if "." in section else f"~{section}")


def test_composing_works_inside_a_hydra_program():
    with hydra.initialize(version_base=None):
        assert composed("recipe=demo").train.steps == 400


@pytest.mark.usefixtures("site")
def test_a_command_goes_over_ssh_with_its_files_and_interpolations_read_here(monkeypatch):
    sent = []

    def ssh(command, input, text):
        sent.append(json.loads(input))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("SEED", "7")
    words = ("recipe=mine", "scale=tiny", "train.seed=${oc.env:SEED}", "~optim.clip", "optim.lr=0.1,0.2")
    with monkeypatch.context() as patch:
        patch.setattr("vlmkit.launch.ssh.subprocess.run", ssh)
        assert main(["train", "-m", "--dry-run", "-cd", "site", *words, "launcher.ssh_host=login"]) == 0
    monkeypatch.delenv("SEED")
    write("sent.yaml", sent[1]["recipe"])
    (config,) = printed(*sent[1]["argv"], "recipe=sent.yaml")
    assert (config["train"]["seed"], config["train"]["steps"], config["optim"]["clip"]) == (7, 10, 1.0)
    assert config["run"]["dir"] == str(Path("runs/mine-tiny/optim.lr=0.2").absolute())


def test_a_circle_of_files_is_refused_within_a_second():
    write("a.yaml", "defaults: [demo, b]\n")
    write("b.yaml", "defaults: [a]\n")
    started = time.process_time()
    with pytest.raises(InputError, match="includes itself"):
        composed("recipe=a")
    assert time.process_time() - started < 1


def test_a_sweep_reads_the_clock_once():
    out = vlmkit("train", "--dry-run", "-m", "recipe=demo", "run.dir=runs/${now:%f}", "train.seed=1,2").out
    first, second = (Path(each["run"]["dir"]) for each in yaml.safe_load_all(out))
    assert first.parent == second.parent and first != second


@pytest.mark.parametrize("word", ["objective.smoothing=0.1", "callbacks.stop.patience=3", "loggers.mine=wandb"])
def test_an_entry_with_no_class_is_refused_before_any_launch(word):
    vlmkit("train", "--dry-run", "recipe=demo", "launcher=slurm", word).refused("names no class")
