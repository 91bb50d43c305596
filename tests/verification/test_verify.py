"""`vlmkit verify` passes on sound code, and names the tensor when a fault is planted."""

import json

import pytest

from tests.support.commands import make_job, rank_console, vlmkit
from tests.support.marks import rarely
from tests.support.ranks import run_ranks
from vlmkit.engine import engine
from vlmkit.job.job import Task
from vlmkit.nn.rotary import Rotation
from vlmkit.verification.run import verify


def verified(*words):
    job = make_job(*words, task=Task.VERIFY)
    return run_ranks(job.layout.world, lambda: verify(job, rank_console(), "test"))[0]


def test_a_layout_passes_through_the_real_launcher():
    outcome = vlmkit("verify", "recipe=qwen3_vl_8b", "--json")
    result = outcome.json()
    assert result["real_width"] is None and "which verify.real_width=true adds" in outcome.err
    assert result["passed"] and result["layout"] == "tp=2 sp"
    assert [row["passed"] for row in result["comparisons"]] == [True] * 3
    assert "one rank vs transformers" in outcome.err and "All equal." in outcome.err


@pytest.mark.parametrize(
    "words",
    [
        "recipe=llama4_maverick parallel.tp=2 parallel.etp=2 parallel.ep=2 freeze=vision",
        "recipe=qwen3_vl_30b_a3b parallel.ep=2 parallel.cp=2 parallel.pp=2 model.capacity_factor=1",
        rarely("recipe=mllama_11b parallel.cp=2"),
    ],
)
def test_other_families_pass_in_fp32_and_bf16(words):
    assert verified(*words.split())["passed"]


def test_a_skipped_gradient_reduction_is_named(monkeypatch):
    monkeypatch.setattr(engine, "sum_tower_slices", lambda *_: None)
    result = verified("recipe=qwen3_vl_8b", "parallel.encoder_tp=1")
    fp32, bf16, oracle = result["comparisons"]
    assert not result["passed"] and oracle["passed"]
    assert fp32["first_mismatch"] == bf16["first_mismatch"] == "model.visual.blocks.0.attn.qkv.weight"


def test_a_fault_on_every_rank_is_caught_by_transformers_and_exits_1(monkeypatch):
    monkeypatch.setattr(Rotation, "__call__", lambda self, heads: heads)
    outcome = vlmkit("verify", "recipe=llama4_omni_8b", "--json")
    assert outcome.status == 1
    assert [row["passed"] for row in json.loads(outcome.out)["comparisons"]] == [True, True, False]
    assert "MISMATCH in one rank vs transformers, fp32: first in vision_model.patch_embedding" in outcome.err
