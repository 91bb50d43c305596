"""What the plan and a rank's environment take a GPU's backend to need."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from tests.support.commands import make_job
from vlmkit.config.keys import with_keys
from vlmkit.launch.rank import _set_environment
from vlmkit.planning import blocks
from vlmkit.resolve.plan import plan
from vlmkit.resolve.settle import settle

TOKENS, BF16 = 8192, 2


def kept_by_decoder(*words):
    one = ("parallel=single", "train.recompute=none", "launcher.nodes=1", "launcher.devices=1")
    # With every token supervised, the last layer skips no rows under either backend.
    return plan([*one, f"plan.row_tokens={TOKENS}", "plan.supervised_share=1", *words])["stages"][0]["decoder_bytes"]


@pytest.mark.parametrize(
    ("words", "layers", "channels"),
    [
        ("recipe=qwen3_vl_8b", 36, 2 * 4096 + 12288),  # Both norms' outputs, and the activation's.
        ("recipe=qwen3_vl_8b peft=lora", 36, 2 * 4096),
        ("recipe=qwen3_vl_8b train.recompute=selective", 36, 4096),
        ("recipe=qwen3_vl_8b train.recompute=full", 36, 0),
        ("recipe=qwen3_vl_8b freeze=projector_only", 36, 0),
        ("recipe=qwen3_vl_30b_a3b", 48, 2048 + 8 * 4 * 768),  # Four tensors for each of a token's eight experts.
    ],
)
def test_transformer_engine_keeps_what_our_layers_make_again(words, layers, channels):
    ours, theirs = (kept_by_decoder(*words.split(), f"model.backend={backend}") for backend in ("torch", "te"))
    assert theirs - ours == layers * TOKENS * channels * BF16


@pytest.mark.parametrize(
    ("is_installed", "words", "backend"),
    [
        (False, "", "torch"),
        (True, "", "te"),
        (True, "model.backend=torch", "torch"),
        (True, "launcher.accelerator=cpu", "torch"),
        (False, "launcher=slurm launcher.container=image.sqsh", "te"),
    ],
)
def test_auto_is_planned_as_the_backend_that_the_ranks_may_find(is_installed, words, backend, monkeypatch):
    if is_installed:
        Path("transformer_engine").mkdir()
    job = settle(["recipe=qwen3_vl_2b", *words.split()], for_plan=True)
    monkeypatch.setattr(blocks, "_is_te_installed", blocks._is_te_installed.__wrapped__)
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    assert blocks.planned_backend(job) == backend


@pytest.mark.parametrize(
    ("accelerator", "given", "expected"),
    [
        ("cuda", {}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
        ("cuda", {"PYTORCH_ALLOC_CONF": ""}, {"PYTORCH_ALLOC_CONF": ""}),
        ("cuda", {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}),
        ("cpu", {}, {}),
    ],
)
def test_a_gpus_allocator_gets_expandable_segments_unless_the_user_has_set_it(accelerator, given, expected):
    job = make_job("recipe=demo")
    with mock.patch.dict(os.environ, given, clear=True):
        _set_environment(replace(job, config=with_keys(job.config, {"launcher.accelerator": accelerator})))
        assert {name: value for name, value in os.environ.items() if "ALLOC" in name} == expected


@pytest.mark.exhaustive
def test_torch_reads_that_setting_after_it_is_imported():
    """A lone rank may have imported it, to size the data."""
    code = "import os, torch; os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'; "
    code += "print(torch._C._accelerator_getAllocatorSettings())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "expandable_segments:True"
