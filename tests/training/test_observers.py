"""The experts' load and the profiler's trace."""

import json
from pathlib import Path

import pytest

from tests.support.commands import train_on_ranks
from tests.support.measuring import fine_tune


def test_expert_load_counts_each_real_token_under_any_layout_and_a_step_is_traced(checkpoint, chats):
    common = (*fine_tune(checkpoint("qwen3_vl_moe"), chats), "train.steps=1", "checkpoint.every=0")
    (alone,) = train_on_ranks(*common, "run.dir=alone", "profile=true")
    (split,) = train_on_ranks(*common, "run.dir=split", "parallel.tp=2", "parallel.pp=2", "train.recompute=full")
    layers = json.loads(Path("alone/expert_load.json").read_text())["layers"]
    assert json.loads(Path("split/expert_load.json").read_text()) == {"step": 1, "layers": layers}
    assert {layer: sum(tokens) for layer, tokens in layers.items()} == dict.fromkeys("0123", 2 * alone["tokens"])
    busiest = sum(max(tokens) / (2 * alone["tokens"] / 8) for tokens in layers.values()) / 4
    assert alone["expert_load"] == split["expert_load"] == pytest.approx(busiest)

    events = json.loads(Path("alone/profile/step_1_rank_0.json").read_text())["traceEvents"]
    assert {"aten::mm", "aten::_fused_adamw_"} <= {event["name"] for event in events}
