"""`make test-gpu-layouts`: the comparisons of the CPU tests, on real devices through the real launcher."""

import importlib.util

import pytest

from tests.parallel.test_layouts import AXES, EIGHT_RANKS, layout_words
from tests.support.commands import make_job, step_metrics, vlmkit_process
from vlmkit.base.hardware import visible_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not visible_gpus(), reason="no NVIDIA GPU")]
needs_te = pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="no Transformer Engine")
BACKENDS = ["torch", pytest.param("te", marks=needs_te)]
RECIPES = ["qwen3_vl_2b", "mllama_11b", "qwen3_vl_30b_a3b", "llama4_scout", "llama4_maverick"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("axes", [(), *((axis,) for axis in AXES), EIGHT_RANKS], ids="+".join)
@pytest.mark.parametrize("recipe", RECIPES)
def test_verify(recipe, axes, backend):
    if recipe in RECIPES[:2] and {"ep", "etp"} & set(axes):
        pytest.skip("a dense model has no experts to split")
    words = (f"recipe={recipe}", "parallel=single", "parallel.encoder_tp=null", *layout_words(axes))
    ranks = make_job(*words, "train.global_batch=24").layout.world * (2 if "dp" in axes else 1)
    if ranks > len(visible_gpus()):
        pytest.skip(f"needs {ranks} GPUs")
    words += ("verify.real_width=false",)  # It would write gigabytes in each of these cases.
    result = vlmkit_process("verify", *words, f"model.backend={backend}", f"launcher.devices={ranks}", "--json").json()
    assert result["passed"] and result["backend"] == backend


@pytest.mark.parametrize("backend", BACKENDS)
def test_verify_smolvlm(backend):
    words = ("recipe=smolvlm_256m", "freeze=none", "launcher.devices=1", f"model.backend={backend}")
    assert vlmkit_process("verify", *words, "--json").json()["passed"]


@needs_te
def test_verify_fp8():
    words = ("recipe=qwen3_vl_30b_a3b", "parallel=single", "launcher.devices=1", "train.precision=fp8")
    assert vlmkit_process("verify", *words, "--json").json()["passed"]


@pytest.mark.parametrize("second_backend", BACKENDS)
def test_a_run_resumes_under_either_backend(second_backend):
    words = ("train", "recipe=qwen3_vl_30b_a3b", "scale=tiny", "parallel=single", "launcher.devices=1")
    words += ("optim.schedule=constant", "optim.warmup=0", "train.precision=fp32", "model.backend=torch")
    for more in (
        ["run.dir=whole"],
        ["run.dir=parts", "train.steps=5"],
        ["run.dir=parts", f"model.backend={second_backend}"],
    ):
        assert vlmkit_process(*words, *more).status == 0
    whole, parts = ([line["loss"] for line in step_metrics(run)] for run in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=1e-5)
