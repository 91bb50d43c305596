"""Under LoRA a checkpoint holds what trains, and knows the base weights that it leaves out."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.runs import (
    assert_follows,
    assert_same_tensors,
    lines_of,
    saved_tensors,
    short_run,
    untimed,
    write_samples,
)
from vlmkit.base.errors import InputError
from vlmkit.config.compose import read_config
from vlmkit.engine.starting_weights import saved_weights
from vlmkit.job.job import Task
from vlmkit.planning.memory import checkpoint_bytes
from vlmkit.resolve.settle import job_of

NORM = "language_model.decoder.final_layernorm.weight"
LORA = ("peft=lora", "peft.rank=4", "optim.lr=1e-3", "launcher.devices=null", "eval.generate=false", "eval.samples=0")


def weights_of(folder):
    return {key for key in saved_tensors(folder) if not key.startswith("optimizer.")}


def reopened(folder):
    job = job_of(read_config(Path(folder, "config.yaml")), Task.EVAL)
    return saved_weights(job, job.run.latest_checkpoint())


@pytest.fixture
def base(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3_vl_tied"), tmp_path / "base")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl_tied", "parallel.tp=2"),
        pytest.param("qwen3_vl_tied", "parallel.pp=2 launcher.devices=4", marks=pytest.mark.exhaustive),
        pytest.param("llama4", "parallel.ep=2", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl_moe", "parallel.tp=2 parallel.ep=2", marks=pytest.mark.exhaustive),
        pytest.param("mllama", "parallel.cp=2 parallel.encoder_pp=1", marks=pytest.mark.exhaustive),
    ],
)
def test_a_resume_is_bit_for_bit_and_another_layout_follows(kind, layout, checkpoint, data):
    def words(folder, steps, *more):
        keys = ("peft.modules_to_save=[embed_tokens]", "train.global_batch=2", f"train.steps={steps}")
        return short_run(data, folder, f"model.pretrained={checkpoint(kind)}", *LORA, *keys, *more)

    whole = train_on_ranks(*words("whole", 3))
    train_on_ranks(*words("broken", 1))
    shutil.copytree("broken", "moved")
    assert untimed(train_on_ranks(*words("broken", 3))) == untimed(whole)
    assert_same_tensors(saved_tensors("broken"), saved_tensors("whole"))
    job = make_job(*words("whole", 3))
    assert weights_of("whole") == job.weights.keys() - job.frozen

    assert_follows(train_on_ranks(*words("moved", 3, *layout.split())), whole)
    assert weights_of("moved") == weights_of("whole")


def test_base_weights_that_began_fresh_are_stored_and_others_are_not(base, data):
    def words(folder, steps):
        keys = (f"model.vision_from={base}", *LORA, "peft.dropout=0.1", "train.global_batch=1", f"train.steps={steps}")
        return short_run(data, folder, "recipe=qwen3_vl_2b", *keys)

    train_on_ranks(*words("whole", 2))
    train_on_ranks(*words("broken", 1))
    outcome = vlmkit("train", *words("broken", 2))
    assert "adapters of rank 4, alpha 32, on qkv" in outcome.out and "Vision     from base" in outcome.out
    assert "LoRA leaves the fresh language and projector weights as drawn" in outcome.out
    assert untimed(lines_of("broken")) == untimed(lines_of("whole"))
    job = make_job(*words("whole", 2))
    left_out = {key for key, weight in job.architecture.weights.items() if weight.part == "vision"}
    assert weights_of("whole") == job.weights.keys() - left_out
    assert checkpoint_bytes(job) == sum(tensor.nbytes for tensor in saved_tensors("whole").values())


def test_changed_bytes_in_the_base_or_other_adapters_are_refused(base, tmp_path):
    data = write_samples(tmp_path / "data", 6)
    words = short_run(data, "run", f"model.pretrained={base}", *LORA, f"data.val={data}", "train.steps=1")
    train_on_ranks(*words)
    vlmkit("train", *words, "peft.alpha=8").refused("peft.alpha: was 32.0, now 8.0")
    vlmkit("eval", *words, "peft=none", "peft.rank=16").refused('peft.method: was "lora", now null')
    vlmkit("eval", *words, "freeze=vision").refused("freeze.vision: was false, now true")

    file, original = base / "model.safetensors", (base / "model.safetensors").read_bytes()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.language_model.norm.weight"][0] += 1e-3
    save_file(tensors, file, {"format": "pt"})
    assert file.stat().st_size == len(original)
    for command in (("train", *words), ("eval", *words), ("generate", "run", "--prompt", "Hi")):
        vlmkit(*command).refused("other base weights", f"model.pretrained={base}", "model.safetensors has changed")
    file.write_bytes(original)
    assert vlmkit("eval", *words, "--json").json()["loss"] == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-6)
    base.rename("elsewhere")
    with pytest.raises(InputError, match="is not a folder any more"):
        reopened("run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(f"pretrained: {base}", f"pretrained: {tmp_path / 'elsewhere'}"))
    assert torch.equal(
        reopened("run").read(NORM), load_file("elsewhere/model.safetensors")["model.language_model.norm.weight"]
    )
    assert len(train_on_ranks(*words, "model.pretrained=elsewhere", "train.steps=2")) == 2


def test_a_base_run_that_went_on_was_pruned_or_was_trained_again_is_refused(data):
    train_on_ranks(*short_run(data, "first", "train.steps=1"))
    train_on_ranks(*short_run(data, "run", "model.pretrained=first", *LORA, "train.steps=1"))
    assert torch.equal(reopened("run").read(NORM), saved_tensors("first")[NORM])

    train_on_ranks(*short_run(data, "first", "train.steps=2"))
    with pytest.raises(InputError, match="that run went on from step_1 to step_2"):
        reopened("run")
    shutil.rmtree("first/checkpoints/step_1")
    with pytest.raises(InputError, match="its step_1 was deleted"):
        reopened("run")
    Path("first/checkpoints/step_2").rename("first/checkpoints/step_1")
    with pytest.raises(InputError, match="its step_1 was replaced"):
        reopened("run")


def test_a_lora_run_gives_its_merged_weights_whole_or_as_parts(base, tmp_path):
    data = write_samples(tmp_path / "data", 6)
    words = short_run(data, "run", f"data.val={data}", "eval.generate=false")
    train_on_ranks(*words, f"model.pretrained={base}", *LORA, "train.steps=2")
    live = metrics("run")[-1]["val_loss"]

    def loss(*sources):
        return vlmkit("eval", *words, "run.dir=new", *sources, "--json").json()["loss"]

    assert loss("model.pretrained=run") == pytest.approx(live, rel=1e-5)
    parts = ("model.language_from=run", "model.vision_from=run")
    assert loss(*parts, "model.projector_from=run") == pytest.approx(live, rel=1e-5)
    assert loss(*parts, f"model.pretrained={base}") != pytest.approx(live, rel=1e-4)
