"""QLoRA: its weights are the library's, its gradients peft's, and both the same under every layout."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from tests.export.test_lora import distance, live_logits
from tests.parallel.test_layouts import assert_like_one_rank, one_rank
from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.exports import export, their_logits, their_model
from tests.support.marks import rarely
from tests.support.measuring import KINDS, assert_equal, fine_tune, measured, on_grid
from tests.support.post_training import post_tune
from tests.support.ranks import run_alone
from tests.support.runs import assert_follows, assert_same_tensors, saved_tensors, short_run, untimed, write_samples
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.verification import oracle
from vlmkit.verification.measure import moved_adapters
from vlmkit.weights.four_bit import four_bit_of
from vlmkit.weights.fresh import FreshWeights
from vlmkit.weights.huggingface import to_published
from vlmkit.weights.table import pieces

QLORA = ("peft=qlora", "peft.rank=4", "model.router_loss=0")
# The checkpoints' towers and experts are narrower than a block. Here two ranks part each row within one.
WIDE = ("vision_config.hidden_size=64", "vision_config.intermediate_size=192", "text_config.moe_intermediate_size=192")


def rounded(matrix):
    return dequantize_4bit(*quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=True))


def wide_model(chats):
    keys = ("parallel=single", "freeze=none", "train.global_batch=2", f"data.train={chats}", "optim.warmup=0")
    return ("recipe=qwen3_vl_30b_a3b", "scale=tiny", *keys, *(f"model.overrides.{each}" for each in WIDE))


def test_each_matrix_and_each_experts_is_the_librarys_own_bit_for_bit(chats):
    whole, quantized = make_job(*wide_model(chats)), make_job(*wide_model(chats), *QLORA)

    def held(job):
        def read(grid):
            parameters = Engine(job, grid, starting_weights(job), StepFunctions()).parameters
            assert {each.key for each in parameters if each.local.is_meta} == job.quantized.keys()
            return {
                each.key: (own.dense() if (own := four_bit_of(each.local)) else each.local.detach()).numpy()
                for each in parameters
            }

        return {key: torch.from_numpy(values) for key, values in on_grid(job, read)[0].items()}

    before, after = held(whole), held(quantized)
    assert quantized.quantized.keys() == {key for key, weight in whole.weights.items() if pieces(weight)}
    for key, weight in whole.weights.items():
        if key not in quantized.quantized:
            assert torch.equal(after[key], before[key]), key
            continue
        ours, theirs = (
            each[key].view(weight.shape) if weight.split == "expert" else to_published(weight, each[key])
            for each in (after, before)
        )
        assert all(torch.equal(one, rounded(other)) for one, other in zip(ours, theirs, strict=True)), key


def test_loss_and_gradients_are_those_of_peft_on_the_dequantized_weights(checkpoint, chats, monkeypatch):
    words = (*fine_tune(checkpoint("qwen3_vl"), chats), *QLORA, "peft.targets=[all-linear]")
    job = make_job(*words)
    names = {adapter: job.architecture.transformers_name(adapter.module) for adapter in job.adapters}

    def add_adapters(model, _):
        get_peft_model(model, LoraConfig(r=4, lora_alpha=job.config.peft.alpha, target_modules=[*names.values()]))
        fresh, matrices = FreshWeights(moved_adapters(job), job.config.train.seed, torch.device("cpu")), {}
        for adapter, name in names.items():
            layer = model.get_submodule(name)
            for weight, theirs in ((adapter.a, layer.lora_A), (adapter.b, layer.lora_B)):
                matrices[weight.published[0]] = theirs["default"].weight
                theirs["default"].weight.data.copy_(*to_published(weight, fresh.read(weight.key)))
        return matrices

    monkeypatch.setattr(oracle, "_merge_adapters", add_adapters)
    monkeypatch.setattr(
        oracle, "_published_gradients", lambda _, __, own: {name: each.grad[None] for name, each in own.items()}
    )
    assert_equal(one_rank(*words), run_alone(lambda: oracle.measure_transformers(job)))


@pytest.mark.parametrize("kind", [kind if kind == "llama4" else rarely(kind) for kind in KINDS])
def test_each_familys_gradients_follow_from_those_of_transformers(kind, checkpoint, chats):
    words = (*fine_tune(checkpoint(kind), chats), *QLORA)
    assert_equal(one_rank(*words), run_alone(lambda: oracle.measure_transformers(make_job(*words))))


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.tp=2 parallel.encoder_tp=2 parallel.etp=2 parallel.sp=true",
        rarely("parallel.tp=2 parallel.sp=false train.recompute=full"),
        rarely("parallel.ep=2 parallel.pp=2 launcher.devices=4"),
        rarely("parallel.cp=2 train.recompute=selective"),
        rarely("parallel.encoder_pp=1"),
        rarely("launcher.devices=2"),
    ],
)
def test_a_layout_equals_one_rank_where_shares_end_within_blocks(layout, chats):
    assert_like_one_rank((*wide_model(chats), *QLORA), *layout.split())


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_each_family_is_the_same_over_tensor_ranks_and_stages(kind, checkpoint, chats):
    assert_like_one_rank((*fine_tune(checkpoint(kind), chats), *QLORA), "parallel.tp=2", "parallel.pp=2")


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "distill", "grpo"])
def test_each_objective_gives_what_lora_does_on_the_dequantized_base(objective, checkpoint, chats):
    base, dequantized = checkpoint("qwen3_vl"), Path("dequantized").absolute()
    other = checkpoint("qwen3_vl", seed=1) if objective == "distill" else "null"
    words = (*post_tune(objective, base, other, chats), *QLORA)

    def write():
        oracle._round_to_four_bits(model := oracle.load_oracle(base), make_job(*words))
        model.save_pretrained(shutil.copytree(base, dequantized))

    run_alone(write)
    assert_equal(measured(*words), measured(*words, "peft.method=lora", f"model.pretrained={dequantized}"))


def test_a_run_keeps_its_adapters_alone_and_resumes_judges_and_exports_on_the_same_bits(checkpoint, tmp_path):
    base, data = checkpoint("qwen3_vl"), write_samples(tmp_path / "data", 3)

    def words(folder, steps):
        keys = (f"data.val={data}", "eval.generate=false", "eval.samples=0", "train.global_batch=1", "optim.lr=3e-3")
        return short_run(data, folder, f"model.pretrained={base}", "peft=qlora", *keys, f"train.steps={steps}")

    whole = train_on_ranks(*words("whole", 2))
    train_on_ranks(*words("run", 1))
    assert untimed(train_on_ranks(*words("run", 2))) == untimed(whole)
    assert_same_tensors(saved_tensors("run"), saved_tensors("whole"))
    assert all(".lora_" in key for key in saved_tensors("run"))
    assert vlmkit("eval", "run", "--json").json()["loss"] == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-6)
    assert "rounded to 4 bits" in (said := export("run", "merged")) and "transformers gives the run's within" in said


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4"])
def test_the_merged_model_and_the_adapter_on_the_librarys_own_layers_are_the_trained_model(kind, checkpoint, chats):
    """transformers leaves stacked experts as they are, so for those only the merged model is the trained one."""
    words = (*fine_tune(checkpoint(kind), chats), *QLORA, "optim.lr=3e-3", "run.dir=run")
    train_on_ranks(*words)
    export("run", "merged")
    assert "on the base as it is published, they differ from the run's" in export("run", "adapter", "--adapter")
    live = live_logits(words)
    assert distance(their_logits(their_model("merged"), "merged", chats), live) < 1e-4
    if kind == "llama4":
        return
    job = make_job(*words)
    unquantized = [module for key, each in job.weights.items() if key not in job.quantized for module in pieces(each)]
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", *unquantized],
    )
    with warnings.catch_warnings(action="ignore"):
        base = AutoModelForImageTextToText.from_pretrained(checkpoint(kind), quantization_config=config)
        assert distance(their_logits(PeftModel.from_pretrained(base, "adapter"), "adapter", chats), live) < 1e-4


@pytest.mark.exhaustive
def test_fresh_weights_are_drawn_again_on_a_resume_under_another_layout(chats):
    words = (*wide_model(chats), *QLORA, "optim.schedule=constant", "eval.generate=false")
    whole = train_on_ranks(*words, "run.dir=whole", "train.steps=3")
    train_on_ranks(*words, "run.dir=run", "train.steps=1")
    assert_follows(train_on_ranks(*words, "run.dir=run", "train.steps=3", "parallel.ep=2"), whole)
    assert "gives the run's within" in export("run", "adapter", "--adapter")
    vlmkit("eval", *words, "run.dir=run", f"data.val={chats}", "train.seed=7").refused("train.seed: was 1234, now 7")


@pytest.mark.exhaustive
def test_a_second_stage_in_four_bits_keeps_what_the_first_learned_and_bf16_says_its_distance(checkpoint, chats):
    words = (*fine_tune(checkpoint("qwen3_vl"), chats), *QLORA, f"data.val={chats}", "train.val_at_start=true")
    train_on_ranks(*words, "train.steps=12", "optim.lr=1e-4", "run.dir=first")
    train_on_ranks(*words, "train.steps=1", "model.pretrained=first", "run.dir=second")
    before, after, second = (
        line["val_loss"] for line in (*metrics("first"), metrics("second")[0]) if "val_loss" in line
    )
    print(before, after, second)
    assert abs(second - after) < 0.2 * (before - after)
    assert "in bfloat16, they differ from the run's by" in export("first", "merged", "--dtype", "bf16")


def test_without_the_library_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("vlmkit.resolve.settle.find_spec", lambda name: None)
    vlmkit("train", "recipe=qwen3_vl_8b", "peft=qlora", "scale=tiny").refused("vlmkit[qlora]")
