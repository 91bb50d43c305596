"""Under each objective, a layout gives one rank's losses and gradients, and draws the same answers."""

import itertools

import pytest

from tests.support.marks import rarely
from tests.support.measuring import assert_equal, measured
from tests.support.post_training import post_tune

LAYOUTS = {
    "tp": "parallel.tp=2",
    "pp": "parallel.pp=2",
    "cp": "parallel.cp=2",
    "ep": "parallel.ep=2 launcher.devices=2",
    "dp": "launcher.devices=2",
    "vpp": "parallel.pp=2 parallel.vpp=2 train.recompute=full",
    "tp+dp": "parallel.tp=2 launcher.devices=4 peft=lora",
    "cp+pp": "parallel.cp=2 parallel.pp=2 peft=lora freeze=vision freeze.projector=true",
}
USUAL = [
    ("dpo", "qwen3_vl_moe", "cp+pp"),
    ("grpo", "qwen3_vl_moe", "ep"),
    ("grpo", "qwen3_5", "cp"),
    ("distill", "qwen3_vl_moe", "tp+dp"),
]
OTHERS = [
    *itertools.product(("dpo", "distill", "grpo"), ["qwen3_vl_moe"], LAYOUTS),
    *itertools.product(("dpo", "grpo"), ("llama4", "mllama", "qwen3_5", "gemma4", "gemma4_e"), ("tp", "cp+pp")),
]


@pytest.mark.parametrize(
    ("objective", "kind", "layout"), [*USUAL, *(rarely(*case) for case in OTHERS if case not in USUAL)]
)
def test_a_layout_equals_one_rank(objective, kind, layout, checkpoint, chats):
    keys = LAYOUTS[layout].split()
    other = "null" if "peft=lora" in keys and objective != "distill" else checkpoint(kind, seed=1)
    words = (*post_tune(objective, checkpoint(kind), other, chats), "train.global_batch=4")
    words += ("objective.on_policy=0.5", "objective.max_completion_length=4") * (
        objective == "distill" and layout != "pp"
    )
    words += tuple(key for key in keys if key.startswith(("peft", "freeze")))
    assert_equal(measured(*words, *keys, steps=2), measured(*words, steps=2))
