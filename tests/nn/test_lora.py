"""LoRA's gradients equal those that follow from transformers', and one rank's under every layout."""

import pytest
import torch

from tests.parallel.test_layouts import assert_like_one_rank, one_rank
from tests.support.commands import make_job
from tests.support.measuring import KINDS, MOE, assert_equal, fine_tune, measured, on_grid
from tests.support.ranks import run_alone
from vlmkit.base.errors import InputError
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.verification.measure import training_data
from vlmkit.verification.oracle import measure_transformers

LAYOUTS = {
    "parallel.tp=2 parallel.sp=false": "llama4_maverick",
    "parallel.tp=2 parallel.encoder_tp=1 train.recompute=selective": "qwen3_vl_moe",
    "parallel.tp=2 parallel.pp=2": "mllama",
    "parallel.ep=2 train.recompute=full": "llama4",
    "parallel.cp=2 parallel.encoder_pp=1": "qwen3_vl_tied",
    "parallel.pp=2 parallel.vpp=2 train.recompute=full": "qwen3_vl",
    "parallel.tp=2 parallel.etp=2 parallel.ep=2 parallel.cp=2": None,
    "parallel.etp=2": None,
    "launcher.devices=2": None,
}


def lora(checkpoint, chats, kind, *words):
    if kind == "qwen3_5_moe":  # With the usual adapters, two experts tie within 1e-6 in step 3, and rounding picks one.
        words = ("train.seed=1", *words)
    return (*fine_tune(checkpoint(kind), chats), "peft=lora", "peft.rank=4", "model.router_loss=0", *words)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        *((kind, "all-linear") for kind in KINDS),
        ("qwen3_vl_moe", "v_proj,up_proj,qkv"),
        ("mllama", "k_proj,gate_proj,multi_modal_projector"),
    ],
)
def test_gradients_follow_from_those_of_transformers(kind, targets, checkpoint, chats):
    words = lora(checkpoint, chats, kind, f"peft.targets=[{targets}]")
    ours = one_rank(*words)
    assert_equal(ours, run_alone(lambda: measure_transformers(make_job(*words))))
    assert all(".lora_" in name for name in ours.gradients)
    assert sum(bool(gradient.any()) for gradient in ours.gradients.values()) > 0.9 * len(ours.gradients)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        pytest.param(kind, words, marks=[] if kind == usual else [pytest.mark.exhaustive])
        for words, usual in LAYOUTS.items()
        for kind in (MOE if "parallel.ep=" in words or "etp" in words else KINDS)
    ],
)
def test_layout_equals_one_rank(kind, words, checkpoint, chats):
    assert_like_one_rank(lora(checkpoint, chats, kind, "peft.targets=[all-linear]"), *words.split())


def test_dropout_is_the_same_when_recomputed_and_on_each_copy(checkpoint, chats):
    """A measurement holds the least and greatest gradient of all copies, so copies that disagree would show."""
    words = lora(checkpoint, chats, "llama4_maverick", "parallel.tp=2", "parallel.sp=false")
    dropped = measured(*words, "peft.dropout=0.3", steps=1)
    assert_equal(measured(*words, "peft.dropout=0.3", "train.recompute=full", steps=1), dropped)
    for least, greatest in dropped.gradients.values():
        torch.testing.assert_close(least, greatest)
    whole = one_rank(*lora(checkpoint, chats, "llama4_maverick", "peft.targets=[all-linear]"))
    assert dropped.losses[0] != pytest.approx(whole.losses[0], rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_adapters_and_saved_modules_move_from_a_start_that_changes_nothing(precision, checkpoint, chats):
    more = "peft.modules_to_save=[multi_modal_projector]", "freeze=vision", f"train.precision={precision}"
    job = make_job(*lora(checkpoint, chats, "llama4", *more), "optim.lr=1e-2")

    def two_steps(grid):
        engine = Engine(job, grid, starting_weights(job), StepFunctions())
        before = {placed.key: placed.local.detach().clone() for placed in engine.parameters}
        assert not any(before[adapter.b.key].any() for adapter in job.adapters)
        optimizer = engine.prepare_training()
        optimizer.scale_rates(1.0)
        for batch, _ in zip(training_data(job).train_dataloader(), range(2), strict=False):
            engine.accumulate_gradients(batch.micro_batches)
            optimizer.step()
        return {placed.key for placed in engine.parameters if not torch.equal(placed.local, before[placed.key])}

    assert {adapter.base.part for adapter in job.adapters} == {"language"}
    assert on_grid(job, two_steps)[0] == {"projector.weight"} | job.weights.keys() - job.architecture.weights.keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("peft.rank=8", "peft.rank has no effect without LoRA; add peft=lora"),
        ("peft=lora peft.targets=[q_prj]", "did you mean q_proj?"),
        ("peft=lora peft.targets=[lm_head]", "peft.modules_to_save=[lm_head]"),
        ("peft=lora peft.targets=[qkv] freeze=vision", "all that qkv names is frozen"),
        ("peft=lora peft.targets=[]", "peft.targets is empty"),
        ("peft=lora peft.dropout=1", "must be a share below 1"),
        ("peft=lora peft.modules_to_save=[nothing]", "matches no weight"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(words, message):
    with pytest.raises(InputError) as refusal:
        make_job("recipe=qwen3_vl_8b", "scale=tiny", *words.split())
    assert message in str(refusal.value)
