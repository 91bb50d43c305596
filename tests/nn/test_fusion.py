"""Compiled kernels give what plain ones and transformers do, and are compiled once."""

import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tests.parallel.test_layouts import AXES, layout_words
from tests.support.commands import make_job
from tests.support.fake_gpu import on_fake_gpu
from tests.support.measuring import KINDS, assert_equal, fine_tune, measured, on_grid
from tests.support.ranks import run_alone
from vlmkit.base.errors import InputError
from vlmkit.engine.compiling import choose_fusion
from vlmkit.nn.elementwise import activate_gated, gelu_tanh
from vlmkit.nn.fusion import fusing
from vlmkit.nn.loss import Head
from vlmkit.parallel.accelerator import Cpu, Cuda
from vlmkit.verification import oracle
from vlmkit.verification.measure import compare_with_noise, measure, training_data

COMPILED = "train.compile=true"
USUAL = "qwen3_vl_moe"
exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def every_kernel_that_a_gpu_compiles(monkeypatch):
    monkeypatch.setattr(Cpu, "faster_uncompiled", ())


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[exhaustive] * (kind != USUAL)) for kind in KINDS])
def test_gradients_equal_those_of_transformers_and_other_lengths_compile_nothing(kind, checkpoint, chats):
    words = (*fine_tune(checkpoint(kind), chats), "model.router_loss=0", "train.global_batch=8", "train.micro_batch=2")
    job, shorter = make_job(*words, COMPILED), make_job(*words, COMPILED, "data.seq_length=61", "train.micro_batch=1")

    def run(grid):
        measurement, made = measure(job, grid, steps=1), graphs()
        measure(shorter, grid, steps=1)
        return measurement, made, graphs()

    ((measurement, made, after_other_lengths),) = on_grid(job, run, seconds=600)
    assert_equal(measurement, *on_grid(job, lambda grid: oracle.measure_transformers(job)))
    assert 5 < made == after_other_lengths


@exhaustive
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        *((USUAL, " ".join(layout_words([axis]))) for axis in AXES if axis != "dp"),
        (USUAL, "launcher.devices=2 train.recompute=selective"),
        (USUAL, "train.recompute=full"),
        (USUAL, "freeze=projector_only"),
        ("llama4", "parallel.tp=2 parallel.ep=2 parallel.pp=2"),
        ("mllama", "parallel.tp=2 parallel.cp=2"),
        ("qwen3_vl_tied", "parallel.pp=2 parallel.tp=2 peft=lora"),
    ],
)
def test_compiled_layouts_equal_one_plain_rank(kind, words, checkpoint, chats):
    same = [word for word in words.split() if word.startswith(("freeze", "peft"))]
    common = (*fine_tune(checkpoint(kind), chats), "train.global_batch=4", "model.router_loss=0.1", *same)
    assert_equal(measured(*common, *words.split(), COMPILED), measured(*common))


@exhaustive
def test_compiled_bf16_is_as_close_to_fp32_as_plain_bf16(checkpoint, chats):
    common, low = fine_tune(checkpoint("qwen3_vl"), chats), "train.precision=bf16"
    comparison = compare_with_noise("", measured(*common, low, COMPILED), measured(*common), measured(*common, low))
    assert comparison.passed, comparison


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=exhaustive)])
def test_a_capped_and_padded_loss_and_a_geglu_equal_autograd_for_any_number_of_rows(is_fused):
    def check(grid):
        torch.manual_seed(0)
        for rows in (7, 0, 1, 2, 16):
            inputs = torch.randn(rows, 16, requires_grad=True), (3 * torch.randn(40, 8)).requires_grad_()
            (both, weight), labels = inputs, torch.randint(37, (rows,))
            logits = (F.gelu(both[:, :8], approximate="tanh") * both[:, 8:]) @ weight[:37].T
            expected = F.cross_entropy(5 * (logits / 5).tanh(), labels, reduction="sum")
            with fusing(is_fused):
                found = Head(labels, activate_gated(gelu_tanh, both), weight, 37, grid.decoder.tp, 5).cross_entropy()
                torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs)) for each in (found, expected)))
        return graphs()

    assert on_grid(make_job("recipe=demo"), check) == [4 * is_fused]


def test_a_machine_with_no_compiler_trains_and_says_so_once(checkpoint, chats, tmp_path, capfd):
    import vlmkit

    def train():
        torch._inductor.config.cpp.cxx = (str(tmp_path / "no-compiler"),)
        torch._inductor.config.force_disable_caches = True
        vlmkit.train(vlmkit.compose(*fine_tune(checkpoint("qwen3_vl"), chats), COMPILED, "run.dir=run"))

    run_alone(train)
    assert "".join(capfd.readouterr()).count("not fused, which is slower: there is no C++ compiler") == 1
    assert (tmp_path / "run/checkpoints/step_3").is_dir()


@pytest.mark.parametrize(
    ("words", "fuses"),
    [("train.steps=300", False), ("train.steps=30000000", True), ("train.steps=30000000 train.compile=false", False)],
)
def test_auto_compiles_only_a_long_run(words, fuses, checkpoint, chats, monkeypatch):
    monkeypatch.setattr("vlmkit.engine.compiling.compiler_fault", lambda device, dtype: None)
    job = make_job(*fine_tune(checkpoint("qwen3_vl"), chats), "train.epochs=null", *words.split())
    assert run_alone(lambda: choose_fusion(training_data(job))[0]) == fuses


def test_the_key_takes_three_values():
    with pytest.raises(InputError, match=r"train\.compile=1 must be auto, true or false"):
        make_job("recipe=demo", "train.compile=1")


@pytest.mark.parametrize(("capability", "chosen"), [((9, 0), "FA3"), ((8, 0), None), ((10, 0), None)])
def test_hopper_takes_flash_attention_3_where_it_is_installed_and_gives_it_back(capability, chosen, tmp_path):
    (tmp_path / "flash_attn_interface.py").touch()
    attention = torch.nn.attention

    def check(grid, gpu):
        sys.path.append(str(tmp_path))
        attention.register_flash_attention_impl("FA3", register_fn=lambda: types.SimpleNamespace(remove=lambda: None))
        with mock.patch("torch.cuda.device"), Cuda().selected(grid.device):
            within = attention.current_flash_attention_impl()
        return within, attention.current_flash_attention_impl()

    assert on_fake_gpu(make_job("recipe=demo"), check, capability) == (chosen, None)
