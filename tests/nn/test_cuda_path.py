"""The CUDA path on fake CUDA tensors, where a stray host tensor or a wait for a value raises. No kernel runs."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.nn.test_fast_path import Calls
from tests.support.commands import make_job
from tests.support.measuring import CPU, fine_tune
from tests.support.ranks import run_alone
from vlmkit.engine.engine import build_chunks
from vlmkit.nn.attention import PackedAttention
from vlmkit.nn.moe import ShardedMoELayer
from vlmkit.parallel import cpu, groups
from vlmkit.verification.measure import training_data

CUDA = torch.device("cuda", 0)


def on_fake_gpu(job, function):
    def run():
        driver = mock.patch.multiple(torch.cuda, current_device=lambda: 0, Stream=mock.Mock(), manual_seed=mock.Mock())
        with (
            driver,
            mock.patch.object(cpu, "adapted_megatron"),
            mock.patch.object(groups.tensor_parallel, "model_parallel_cuda_manual_seed"),
            mock.patch("torch.nn.attention.varlen._should_use_cudnn", return_value=False),
        ):
            grid = dataclasses.replace(groups.join(job.layout, CPU, seed=0), device=CUDA)
            batch = next(iter(training_data(job).train_dataloader())).micro_batches[0]
            with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
                (model,) = build_chunks(job, grid, None)
                assert {parameter.device for parameter in model.parameters()} == {CUDA}
                with Calls() as calls:
                    function(model, batch.map(mode.from_tensor).to(CUDA))
        return [name for name, _ in calls.seen]

    return run_alone(run)


def small(recipe, chats, *words):
    return make_job(
        f"recipe={recipe}", "scale=tiny", "parallel=single", f"data.train={chats}", "train.recompute=none", *words
    )


@pytest.mark.parametrize(
    ("recipe", "words", "layers"),
    [
        ("qwen3_vl_2b", [], 4 + 4),
        ("mllama_11b", ["data.pack=true"], 3 + 4),
        ("llama4_omni_8b", ["model.overrides.text_config.moe_layers=[]"], 2 + 4),
    ],
)
def test_a_dense_forward_pass_stays_on_the_device_and_uses_flash_attention(recipe, words, layers, chats):
    def forward(model, batch):
        assert len(batch.image_slots)
        assert model(batch).cross_entropy().device == CUDA

    calls = on_fake_gpu(small(recipe, chats, "train.precision=bf16", "data.seq_length=2048", *words), forward)
    assert sum("varlen_attn" in name for name in calls) == layers
    assert not [name for name in calls if "scaled_dot_product" in name or "local_scalar" in name]


def test_fp32_takes_sdpa_as_flash_attention_has_none(checkpoint, chats):
    job = make_job(*fine_tune(checkpoint("qwen3_vl"), chats))

    def forward(model, batch):
        layers = [module for module in model.modules() if isinstance(module, PackedAttention)]
        with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
            calls_by_layer = []
            for layer in layers:
                layer.register_forward_hook(lambda *_: calls_by_layer.append(sdpa.call_count))
            assert model(batch).cross_entropy().device == CUDA
        assert len(set(calls_by_layer) - {0}) == len(layers) > 0  # Each layer added a call.
        for query, key, _ in (call.args for call in sdpa.call_args_list):
            assert (query.device, query.dtype, query.shape[1]) == (CUDA, torch.float32, key.shape[1])

    assert not [name for name in on_fake_gpu(job, forward) if "varlen_attn" in name]


@pytest.mark.parametrize("recipe", ["qwen3_vl_30b_a3b", "llama4_omni_8b"])
def test_router_and_experts_stay_on_the_device(recipe, chats):
    """Megatron's dispatcher between them reads the counts on the host, which fake tensors cannot give."""

    def route_and_compute(model, batch):
        layer = next(module for module in model.modules() if isinstance(module, ShardedMoELayer))
        hidden = model.language_model.embed(batch)
        weights, _ = layer.route(hidden, packed_seq_params=model.language_model._context(batch))
        output, _ = layer.experts(hidden.squeeze(1), torch.ones(8, dtype=torch.int64), weights[:, 0])
        assert (output.device, output.dtype) == (CUDA, torch.bfloat16)

    calls = on_fake_gpu(small(recipe, chats, "train.precision=bf16"), route_and_compute)
    assert sum("grouped_mm" in name for name in calls) == 2
