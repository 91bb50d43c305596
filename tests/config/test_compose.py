"""Recipes, presets and keys: which wins, and what bad ones are told."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import make_job, vlmkit
from vlmkit.base.errors import InputError
from vlmkit.config import files
from vlmkit.config.compose import compose
from vlmkit.config.keys import FIELDS


def composed(*words):
    return compose(words).config


def test_a_typed_preset_beats_the_recipe_and_a_typed_key_beats_both_in_any_order():
    parallel = composed("parallel.cp=2", "parallel=single", "recipe=llama4_scout").parallel
    assert (parallel.tp, parallel.ep, parallel.etp, parallel.sp, parallel.cp) == (1, 1, 1, False, 2)


def test_a_model_preset_keeps_nothing_of_the_recipes_model():
    assert composed("recipe=llama4_scout", "model=qwen3_vl_2b").model == composed("recipe=qwen3_vl_2b").model


@pytest.mark.parametrize("base", ["qwen3_vl_8b", "/recipe: qwen3_vl_8b", "recipe/qwen3_vl_8b"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_recipe_extends_a_shipped_one(base, encoding):
    text = f"defaults:\n  - {base}\n  - override /freeze: vision\n  - _self_\ntrain:\n  steps: 7\noptim:\n  lr: 1e-4\n"
    Path("mine.yaml").write_text(text + "  vision_lr: ${optim.lr}\n", encoding=encoding, newline="\r\n")
    config = composed("recipe=./mine.yaml")
    assert (config.name, config.parallel.tp, config.freeze.vision) == ("mine", 2, True)
    assert (config.train.steps, config.train.epochs, config.optim.vision_lr) == (7, None, 1e-4)


def test_a_preset_in_a_defaults_list_replaces_the_keys_of_the_recipe_before_it():
    for entry in ("parallel: single", "override /parallel: single", "parallel/single"):
        Path("mine.yaml").write_text(f"defaults:\n- llama4_scout\n- {entry}\nparallel: {{cp: 2}}\n")
        parallel = composed("recipe=mine").parallel
        assert (parallel.tp, parallel.ep, parallel.cp) == (1, 1, 2)


def test_files_name_each_other_from_their_own_folder_whatever_its_name():
    folder = Path("a b@c, ${d} [é]")
    folder.mkdir()
    (folder / "near.yaml").write_text("# @author someone\ndefaults: [vision]\nprojector: true\n")
    (folder / "base@2.yml").write_text("defaults: [demo, {freeze: near}]\n")
    (folder / "top.yaml").write_text("defaults: [base@2.yml]\n")
    config = composed(f"recipe={folder}/top.yaml")
    assert (config.name, config.train.steps, config.freeze.vision, config.freeze.projector) == ("top", 400, True, True)


def test_a_users_own_dataset_is_picked_by_name_or_path():
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/pets.yaml").write_text("train: pets.jsonl\n")
    for name in ("pets", "conf/data/pets.yaml"):
        data = composed("recipe=demo", f"data={name}").data
        assert (data.train, data.seq_length) == ("pets.jsonl", 512)


@pytest.mark.parametrize(
    "text", ["my chats, v2 (é).jsonl", "a=b;$(c)[0].jsonl", "${oc.env:HOME}", "\\${x}", "1e3", "null.x"]
)
def test_a_path_stays_text_through_a_resolved_config(text):
    Path(text).touch()
    config = make_job("recipe=demo", f"data.train={text}").config
    assert Path(config.data.train).name == text
    Path("config.yaml").write_text(files.to_yaml(config))
    assert make_job("recipe=config.yaml").config == config


@pytest.mark.parametrize("recipe", files.shipped("recipe"))
def test_a_printed_recipe_and_a_resolved_config_repeat_the_job(recipe):
    Path(f"{recipe}.yaml").write_text(vlmkit("recipes", recipe).out)
    assert composed(f"recipe={recipe}.yaml") == composed(f"recipe={recipe}")
    tiny = make_job(f"recipe={recipe}", "scale=tiny", "train.steps=33").config
    Path("config.yaml").write_text(files.to_yaml(tiny))
    assert make_job("recipe=config.yaml").config == tiny


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        ("", ["recipe=NAME"]),
        ("recipe=qwen3_vl_8", ["did you mean qwen3_vl_8b"]),
        ("recipe=./absent.yaml", ["no file", "absent.yaml"]),
        ("recipe=demo train.stepz=3", ["train.stepz", "did you mean train.steps"]),
        ("recipe=demo lr=3", ["did you mean optim.lr"]),
        ("recipe=demo train.steps=ten", ["train.steps=ten", "whole number"]),
        ("recipe=demo train.steps=0", ["at least 1"]),
        ("recipe=demo optim.lr=nan", ["optim.lr", "a number"]),
        ("recipe=demo train.precision=fp16", ["bf16, fp32 or fp8"]),
        ("recipe=demo train.steps=3 train.epochs=1", ["keep one"]),
        ("recipe=demo freeze=visoin", ["did you mean vision"]),
        ("recipe=demo freeze.patterns=abc", ["list in brackets"]),
        ("recipe=demo +lr=3", ["did you mean optim.lr"]),
        ("recipe=demo ++train.stepz=3", ["did you mean train.steps"]),
        ("recipe=demo ~train.stepz", ["did you mean train.steps"]),
        ("recipe=demo ~loggers.absent", ["~loggers.absent", "no such key"]),
        ("recipe=demo ~train.steps=3", ["its value is 400"]),
        ("recipe=demo ~peft", ["picks no peft"]),
        ("recipe=demo optim.lr=${absent}", ["optim.lr", "absent"]),
        ("recipe=demo train.steps=${name}", ["train.steps", "demo"]),
        ("recipe=demo data.train=${oc.env:VLMKIT_NOT_SET}", ["data.train", "VLMKIT_NOT_SET"]),
        ("model.pretrained=a/b run.dir=runs/${name}", ["run.dir", "chooses later"]),
        ("recipe=demo hydra.run.dir=x", ["use run.dir"]),
        ("recipe=demo --config-dir absent", ["--config-dir absent", "not a folder"]),
        ("recipe=demo --resolve", ["--cfg job"]),
        ("recipe=demo --multirun freeze=glob(absent*)", ["no values"]),
        ("recipe=demo steps", ["KEY=VALUE"]),
        ("recipe=demo data.train=absent.jsonl", ["data.train", "absent.jsonl"]),
        ("recipe=demo model.pretrained=./absent", ["model.pretrained", "not a folder"]),
        ("recipe=demo model.backend=te launcher.accelerator=cpu", ["model.backend=te", "GPU", "use torch"]),
        ("recipe=demo freeze.patterns=[*.layers.9.*]", ["matches no weight"]),
        ("recipe=demo freeze.except_patterns=[pos_embed]", ["did you mean *pos_embed*"]),
        ("recipe=demo freeze.patterns=[*q_proj*]", ["k_proj", "one tensor"]),
        ("recipe=demo freeze=projector_only freeze.projector=true", ["nothing to train"]),
        (
            "recipe=demo model.overrides.text_config.hiden_size=8",
            ["text_config.hiden_size", "did you mean hidden_size"],
        ),
        (
            "recipe=demo model.overrides.text_config.rope_theta=10",
            ["no effect", "text_config.rope_parameters.rope_theta"],
        ),
        ("recipe=demo model.architecture.vision_config.deepstack_visual_indexes.x=3", ["list of whole numbers"]),
        ("recipe=llama4_scout model.overrides.text_config.use_qk_norm=no", ["true or false"]),
        ("recipe=llama4_scout model.overrides.text_config.layer_types=3", ["layer_types=3"]),
        ("recipe=llama4_scout model.overrides.text_config.moe_layers=[99]", ["none of the 48 layers"]),
        ("recipe=llama4_scout model.overrides.text_config.head_dim=7", ["must be even"]),
        ("recipe=demo model.pretrained=~nobody-here/x", ["not a folder"]),
        (f"recipe=demo run.dir={'x' * 300}", ["run.dir", "too long"]),
        ("recipe=demo optim.eps=0", ["divides by zero"]),
    ],
)
def test_bad_words_get_status_2_and_the_way_out(words, phrases):
    vlmkit("train", *words.split()).refused(*phrases)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("defaults: [demo]\ntrain:\n  stepz: 1\n", "train.stepz"),
        ("defaults: [demo]\nfreeze: vision\n", "under defaults:"),
        ("defaults: [demo]\ntrain.steps: 3\n", "nested"),
        ("defaults: [mine]\n", "includes itself"),
        ("train:\n\tsteps: 1\n", "line 2"),
        ("train: {steps: 1}\ntrain: {seed: 2}\n", "duplicate key"),
        ("defaults: [demo]\noptim:\n  lr: ${absent}\n", "absent"),
        ("- a\n", "keys and values"),
        ("defaults: demo\n", "must be a list"),
        ("defaults: [demo, {freeze: visoin}]\n", "did you mean vision"),
        ("defaults: [demo, ./absent.yaml]\n", "no file"),
        ("defaults: [demo, {optim: absent}]\n", "Could not find 'optim/absent'"),
        ("defaults: [demo, {freeze: '???'}]\n", "You must specify 'freeze'"),
        ("defaults: [demo]\ndata:\n  train: ???\n", "add data.train=VALUE"),
    ],
)
def test_a_bad_recipe_file_is_named(text, phrase):
    Path("mine.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.yaml.*{phrase}"):
        composed("recipe=mine.yaml")


def test_help_recipes_and_config_errors_import_no_torch():
    code = """if True:
        import sys
        from vlmkit.cli.main import main
        commands = ["recipes", "train recipe=llama4_maverick", "train recipe=demo --dry-run"]
        statuses = [main(command.split()) for command in commands]
        assert statuses == [0, 2, 0], statuses
        assert not {"torch", "transformers", "nemo_run"} & set(sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).returncode == 0


def test_every_key_is_in_the_docs():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert [key for key in FIELDS if f"`{key}`" not in docs] == []
