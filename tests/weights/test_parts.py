"""A model whose parts come from different places."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_checkpoint
from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.runs import saved_tensors
from tests.support.text_models import edit_config, make_llama
from vlmkit.base.errors import InputError
from vlmkit.config.files import to_yaml
from vlmkit.engine.starting_weights import BaseWeights
from vlmkit.job.job import Task
from vlmkit.job.sources import part_sources
from vlmkit.weights.huggingface import to_published

RECIPES = {"qwen3_vl": "qwen3_vl_2b", "llama4": "llama4_omni_8b", "mllama": "mllama_11b", "smolvlm": "smolvlm_256m"}
# How transformers' names of each part begin, most specific first.
PREFIXES = {
    "projector": ("multi_modal_projector.", "model.connector.", "model.visual.merger.", "model.visual.deepstack_"),
    "vision": ("vision_model.", "model.vision_model.", "model.visual."),
    "language": ("",),
}


def published_part(folder, part):
    def part_of(name):
        return next(each for each, prefixes in PREFIXES.items() if name.startswith(prefixes))

    return {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if part_of(name) == part}


def assert_part_is(job, part, folder):
    homes, expected = BaseWeights(job).homes, published_part(folder, part)
    found = {
        name: tensor
        for key, weight in job.weights.items()
        if weight.part == part
        for name, tensor in zip(weight.published, to_published(weight, homes[key].read(key)), strict=True)
    }
    assert found.keys() == expected.keys() and found
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def tiny(family, *more, **sources):
    named = (f"model.{key}={folder}" for key, folder in sources.items())
    return (f"recipe={RECIPES[family]}", "scale=tiny", "parallel=single", *named, *more)


@pytest.mark.parametrize("family", RECIPES)
def test_each_part_comes_from_its_own_source_which_wins_over_pretrained(family, checkpoint, tmp_path):
    base, other = checkpoint(family), tmp_path / "other"
    make_checkpoint(family, other, seed=1)
    for named in PREFIXES:
        job = make_job(*tiny(family, pretrained=base, **{f"{named}_from": other}))
        for part in PREFIXES:
            assert_part_is(job, part, other if part == named else base)


@pytest.mark.parametrize(
    ("family", "part"),
    [
        pytest.param(family, part, marks=[] if (family, part) == ("qwen3_vl", "vision") else pytest.mark.exhaustive)
        for family in RECIPES
        for part in ("vision", "language")
    ],
)
def test_one_part_joins_fresh_ones_of_other_widths_and_trains(family, part, checkpoint, chats):
    source = checkpoint(family)
    words = tiny(family, f"data.train={chats}", "train.steps=1", f"freeze={part}", **{f"{part}_from": source})
    outcome = vlmkit("train", *words, "run.dir=run")
    assert outcome.status == 0, outcome
    lines = {line.split()[0]: line.split(maxsplit=1)[1] for line in outcome.out.splitlines()}
    assert {each: lines[each.title()] for each in PREFIXES} == {
        each: f"from {source}" if each == part else "fresh, from seed 1234" for each in PREFIXES
    }
    job = make_job(*tiny(family, **{f"{part}_from": "run"}))  # And on again, from the run.
    assert_part_is(job, part, source)
    assert job.architecture.decoder.hidden == (128 if part == "language" else 64)


def test_a_dense_qwens_tower_joins_an_moe_language_model(checkpoint):
    sources = {"language_from": checkpoint("qwen3_vl_moe"), "vision_from": checkpoint("qwen3_vl_tied")}
    job = make_job(*tiny("llama4", **sources))  # With both named, the recipe's family does not matter.
    assert job.architecture.decoder.experts and not job.architecture.decoder.tied
    assert_part_is(job, "language", sources["language_from"])
    assert_part_is(job, "vision", sources["vision_from"])


def test_the_pretrained_projector_starts_fresh_if_it_no_longer_fits(checkpoint, tmp_path):
    job = make_job(*tiny("llama4", pretrained=checkpoint("llama4"), language_from=make_llama(tmp_path / "llama")))
    Path("resolved.yaml").write_text(to_yaml(job.config))
    for each in (job, make_job("recipe=resolved.yaml")):
        assert {part: source.key for part, source in part_sources(each.config.model).items()} == {
            "language": "model.language_from",
            "vision": "model.pretrained",
        }
        assert each.config.model.architecture == job.config.model.architecture
    without = make_job("recipe=resolved.yaml", "model.language_from=null")
    assert without.architecture.decoder.hidden == 128 and len(part_sources(without.config.model)) == 3


def test_files_that_hold_only_other_parts_are_not_needed(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama4"), tmp_path / "sharded")
    tower, names = published_part(checkpoint("llama4"), "vision"), load_file(folder / "model.safetensors").keys()
    (folder / "model.safetensors").unlink()
    save_file(tower, folder / "model-1.safetensors")
    files = {name: f"model-{1 if name in tower else 2}.safetensors" for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_part_is(make_job(*tiny("llama4", vision_from=folder)), "vision", checkpoint("llama4"))
    with pytest.raises(InputError, match=r"model-2\.safetensors cannot be read"):
        BaseWeights(make_job(*tiny("llama4", language_from=folder))).fill()


def test_parts_that_do_not_go_together_are_refused(checkpoint, tmp_path):
    llama, llama4 = make_llama(tmp_path / "llama"), checkpoint("llama4")
    fewer = "model.overrides.vision_config.num_hidden_layers=5"
    for words, phrase in [
        (tiny("mllama", vision_from=llama4), "decoder takes only its own family's tower"),
        (tiny("llama4", vision_from=llama), "model_type is llama;"),
        (tiny("llama4", projector_from=llama4), "linear_1.weight is [128, 144], where they need [64, 96]"),
        (tiny("llama4", vision_from="./absent"), "model.vision_from=./absent is not a folder"),
        (tiny("llama4", "model.architecture.vision_config.hidden_size=8", vision_from=llama4), "model.overrides"),
        (tiny("llama4", fewer, vision_from=llama4), "no place for: vision_model.model.layers.5"),
        (tiny("llama4", language_from=edit_config(make_llama(tmp_path / "b"), num_hidden_layers=5)), "lacks model.l"),
    ]:
        with pytest.raises(InputError) as error:
            BaseWeights(make_job(*words)).fill()
        assert phrase in str(error.value)


def test_the_second_stage_starts_from_the_firsts_run(chats):
    common = ("scale=tiny", f"data.train={chats}", f"data.val={chats}", "train.steps=1", "eval.samples=0")
    assert vlmkit("train", "recipe=llama4_omni_tune", "--dry-run", "launcher=slurm").status == 0
    outcome = vlmkit("train", "recipe=llama4_omni_tune", "launcher.check_fit=false")
    outcome.refused("has not been trained yet", "vlmkit train recipe=llama4_omni_align")

    train_on_ranks("recipe=llama4_omni_align", *common)
    aligned = metrics("runs/llama4_omni_align-tiny")[-1]["val_loss"]
    start = vlmkit("eval", "recipe=llama4_omni_tune", *common, "parallel=single", "--json").json()
    assert start["loss"] == pytest.approx(aligned, rel=1e-6)
    train_on_ranks("recipe=llama4_omni_tune", *common, "parallel=single", "optim.warmup=0", "optim.schedule=constant")
    first, second = (saved_tensors(f"runs/llama4_omni_{stage}-tiny") for stage in ("align", "tune"))
    assert [key for key in first if key.startswith("optimizer.state.param.")] == [
        "optimizer.state.param.projector.weight"
    ]
    moved = {key.split(".")[0] for key in first if key in second and not torch.equal(first[key], second[key])}
    assert moved == {"language_model", "projector", "optimizer"}


@pytest.mark.exhaustive
def test_verify_shrinks_the_shape_of_the_parts_and_reads_no_weights(tmp_path):
    (make_llama(tmp_path / "llama", tie_word_embeddings=True) / "model.safetensors").unlink()
    words = ("recipe=llama4_omni_8b", "model.language_from=llama")
    decoder = make_job(*words, task=Task.VERIFY).architecture.decoder
    assert decoder.tied and not decoder.experts and all(layer.mixer.rotary for layer in decoder.stack)
    assert vlmkit("verify", *words, "--json").json()["passed"]
