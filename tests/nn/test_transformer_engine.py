"""`make test-te`: real Transformer Engine layers without a GPU. Plain torch stands in for their kernels."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.support.commands import make_job
from tests.support.measuring import DENSE, KINDS, assert_equal, fine_tune, on_grid
from vlmkit.config.keys import with_keys
from vlmkit.data.batch import Segments
from vlmkit.engine.backend_choice import attention_kernels
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.nn.attention import PackedAttention, attend
from vlmkit.nn.lora import adapter_parameters, add_adapters
from vlmkit.resolve.settle import job_of
from vlmkit.verification.measure import Measurement, gather_published, moved_adapters, training_data
from vlmkit.weights.checkpoint import load_tensors, save_checkpoint, weights_to_write
from vlmkit.weights.fresh import fill_fresh
from vlmkit.weights.placement import Placed, placed_parameters

pytestmark = pytest.mark.te


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def on_cpu(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        return func(*map(on_cpu, args), **{name: on_cpu(value) for name, value in (kwargs or {}).items()})


@contextlib.contextmanager
def pretend_h100():
    properties = mock.Mock(major=9, minor=0, multi_processor_count=132)
    driver = {
        "is_available": True,
        "get_device_properties": properties,
        "get_device_capability": (9, 0),
        "current_device": 0,
    }
    with (
        mock.patch.multiple(
            torch.cuda, Stream=mock.Mock(), **{name: mock.Mock(return_value=v) for name, v in driver.items()}
        ),
        CudaMeansCpu(),
    ):
        yield


def build(job, grid, backend, fill=None, **keys):
    """With Transformer Engine's attention even in fp32, which it has no packed kernel for."""
    job = job_of(with_keys(job.config, {"model.backend": backend, **keys}), job.task)
    with pretend_h100(), mock.patch("vlmkit.nn.transformer_engine.packed_kernel_name", return_value="cuDNN"):
        return build_chunks(job, grid, fill)


@pytest.mark.parametrize(
    ("precision", "cudnn_takes_it", "has_flash_attn", "kernel"),
    [
        ("bf16", True, False, "cuDNN"),
        ("bf16", False, True, "flash-attn 2.8.3"),
        ("bf16", False, False, None),
        ("fp32", True, True, None),
    ],
)
def test_where_it_would_fall_to_dense_attention_torchs_kernel_takes_packed_rows(
    precision, cudnn_takes_it, has_flash_attn, kernel
):
    """Its own choice runs. Only cuDNN's answer, which needs a GPU, and what is installed are made up."""
    job = make_job("recipe=qwen3_vl_2b", "scale=tiny", "parallel=single", f"train.precision={precision}")

    def check(grid):
        from transformer_engine.pytorch.attention.dot_product_attention import utils

        choices = utils.FusedAttnBackend
        answer = choices.F16_arbitrary_seqlen if cudnn_takes_it else choices.No_Backend
        if has_flash_attn:
            utils.FlashAttentionUtils.version = utils.PkgVersion("2.8.3")
            utils.FlashAttentionUtils.set_flash_attention_version()
        with pretend_h100(), mock.patch.object(utils.tex, "get_fused_attn_backend", return_value=(answer, "")):
            (model,) = build_chunks(job_of(with_keys(job.config, {"model.backend": "te"}), job.task), grid, None)
            kernels = {module.kernel for module in model.modules() if isinstance(module, PackedAttention)}
            return {getattr(each, "func", type(each)).__name__ for each in kernels}, attention_kernels()

    ((kernels, said),) = on_grid(job, check)
    assert kernels == {"FusedAttention" if kernel else "attend"}
    if precision == "bf16":
        assert said.endswith(f"under te, {kernel or 'which has no kernel for packed rows on this GPU'}")


def layouts(kind):
    return ["parallel.tp=1", "parallel.tp=2 parallel.pp=2" if kind in DENSE else "parallel.tp=2 parallel.ep=2"]


@pytest.mark.parametrize(("kind", "layout"), [(kind, layout) for kind in KINDS for layout in layouts(kind)])
def test_a_torch_checkpoint_loads_into_te_layers_and_is_saved_back_unchanged(kind, layout, checkpoint, chats, tmp_path):
    job = make_job(*fine_tune(checkpoint(kind), chats), *layout.split())

    def round_trip(grid):
        original = placed_parameters(build(job, grid, "torch", starting_weights(job)))
        save_checkpoint(tmp_path / "from_torch", weights_to_write(original, grid), {})
        torch.distributed.barrier()  # Rank 0 moves the folder into place after the others have returned.
        chunks = build(job, grid, "te")
        classes = {type(module).__name__ for module in chunks[0].modules()}
        assert {"TELayerNormColumnParallelLinear", "TERowParallelLinear", "TEDotProductAttention"} <= classes
        assert ("TEGroupedMLP" in classes) == (kind not in DENSE) and "ColumnParallelLinear" not in classes
        load_tensors(tmp_path / "from_torch", placed_parameters(chunks))
        save_checkpoint(tmp_path / "from_te", weights_to_write(placed_parameters(chunks), grid), {})
        torch.distributed.barrier()
        returned = placed_parameters(build(job, grid, "torch"))
        load_tensors(tmp_path / "from_te", returned)
        assert all(torch.equal(before.local, after.local) for before, after in zip(original, returned, strict=True))

    on_grid(job, round_trip)


def test_fp8_layers_build_with_the_same_tensors(checkpoint, chats):
    job = make_job(*fine_tune(checkpoint("qwen3_vl_moe"), chats))

    def check(grid):
        (chunk,) = build(job, grid, "te", **{"train.precision": "fp8"})
        assert chunk.config.fp8 and not chunk.vision_model.config.fp8
        assert {placed.key for placed in placed_parameters([chunk])} == set(job.architecture.weights)

    on_grid(job, check)


def _norm(module, hidden, weight, bias, rms):
    if module.zero_centered_gamma:
        weight = 1 + weight
    width = hidden.shape[-1:]
    return (
        F.rms_norm(hidden, width, weight, module.eps) if rms else F.layer_norm(hidden, width, weight, bias, module.eps)
    )


def _linear(module, hidden):
    output = F.linear(hidden, module.weight)
    return (output, module.bias) if module.return_bias else output + module.bias if module.use_bias else output


def _norm_and_linear(module, inp, **_):
    rms = module.normalization == "RMSNorm"
    return _linear(module, _norm(module, inp, module.layer_norm_weight, module.layer_norm_bias, rms))


def _grouped(module, inp, m_splits, **_):
    parts = inp.split([int(count) for count in m_splits])
    return torch.cat([F.linear(part, getattr(module, f"weight{expert}")) for expert, part in enumerate(parts)])


def _attention(
    module, query_layer, key_layer, value_layer, qkv_format, cu_seqlens_q, max_seqlen_q, attn_mask_type, **_
):
    lengths = cu_seqlens_q.diff().tolist()
    assert (qkv_format, cu_seqlens_q.dtype, max_seqlen_q) == ("thd", torch.int32, max(lengths))
    assert key_layer.shape[1:] == (module.num_gqa_groups_per_partition, module.hidden_size_per_attention_head_k)
    causal = {"padding_causal": True, "padding": False}[attn_mask_type]
    return attend(
        query_layer,
        key_layer,
        value_layer,
        Segments.of(lengths),
        Segments.of(_["cu_seqlens_kv"].diff().tolist()),
        causal,
    ).flatten(1)


@contextlib.contextmanager
def plain_kernels(calls):
    """Each call must bind to the real signature, and then gets what Transformer Engine documents, in plain torch."""
    import transformer_engine.pytorch as te

    def stand_in(kind, compute):
        signature = inspect.signature(kind.forward)

        def forward(module, *args, **kwargs):
            calls.add(kind.__name__)
            arguments = signature.bind(module, *args, **kwargs).arguments
            return compute(*[arguments.pop(name) for name in list(arguments)[:2]], **arguments)

        return mock.patch.object(kind, "forward", forward)

    with (
        stand_in(te.Linear, lambda module, inp, **_: _linear(module, inp)),
        stand_in(te.LayerNormLinear, _norm_and_linear),
        stand_in(te.GroupedLinear, _grouped),
        stand_in(te.RMSNorm, lambda module, inp, **_: _norm(module, inp, module.weight, None, rms=True)),
        stand_in(te.LayerNorm, lambda module, inp, **_: _norm(module, inp, module.weight, module.bias, rms=False)),
        stand_in(te.DotProductAttention, _attention),
    ):
        yield


@pytest.mark.parametrize("layout", ["parallel.cp=1", "parallel.cp=2", "peft=lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_call_fits_the_real_signature_and_the_wiring_gives_the_torch_backends_numbers(
    kind, layout, checkpoint, chats
):
    job = make_job(*fine_tune(checkpoint(kind), chats), layout, "data.seq_length=1024")

    def compare(grid):
        batch, calls, results = next(iter(training_data(job).train_dataloader())).micro_batches[0], set(), []
        for backend in ("te", "torch"):
            (model,) = build(job, grid, backend, starting_weights(job))
            add_adapters(model, job.adapters, job.config.peft)
            fill_fresh(adapter_parameters([model]), moved_adapters(job), seed=0)
            with plain_kernels(calls), mock.patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None):
                loss = model(batch).cross_entropy()
                loss.backward()
            parameters = adapter_parameters([model]) or placed_parameters([model])
            parameters = [each for each in parameters if each.local.requires_grad]  # Gemma 4 also stores constants.
            gradients = [Placed(each.key, each.global_shape, each.local.grad, each.blocks) for each in parameters]
            for each in gradients:
                torch.distributed.all_reduce(each.local)
            norm = torch.nn.utils.get_total_norm([each.local for each in gradients]).item()
            results.append(Measurement([loss.item()], [norm], gather_published(gradients, job.weights)))
        assert calls >= {"Linear", "RMSNorm", "DotProductAttention"}
        assert ("LayerNormLinear" in calls) == (not job.adapters)
        assert ("GroupedLinear" in calls) == (kind not in DENSE and not job.adapters)
        return results

    assert_equal(*on_grid(job, compare)[0])
