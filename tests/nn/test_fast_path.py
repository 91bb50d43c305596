"""Work that cannot change the result is not done."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.commands import make_job
from tests.support.measuring import assert_equal, fine_tune, measured, on_grid
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.nn import loss
from vlmkit.parallel.cpu_kernels import MultiplyInFp32
from vlmkit.verification.measure import training_data

VOCABULARY = 512


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen.append((str(func), [tuple(each.shape) for each in tree_leaves(result) if torch.is_tensor(each)]))
        return result


def one_step(*words):
    """Return the batch's token counts, and each operation of a step with the shapes of its results."""
    job = make_job(*words, "train.global_batch=1")

    def step(grid):
        engine = Engine(job, grid, starting_weights(job), StepFunctions())
        optimizer = engine.prepare_training()
        (batch,) = next(iter(training_data(job).train_dataloader())).micro_batches
        with Calls() as calls:
            engine.accumulate_gradients([batch])
            optimizer.step()
        return len(batch.tokens), batch.token_count, len(batch.supervised), calls.seen

    return on_grid(job, step)[0]


@pytest.mark.parametrize(("kind", "top_k"), [("qwen3_vl_moe", 2), ("llama4", 1)])
def test_no_padding_mask_spare_logits_or_spare_expert_work(kind, top_k, checkpoint, chats):
    length, tokens, supervised, calls = one_step(*fine_tune(checkpoint(kind), chats), "data.seq_length=4096")
    shapes = [shape for _, results in calls for shape in results]
    assert length == tokens
    assert not [shape for shape in shapes if shape.count(tokens) > 1]
    assert (supervised, VOCABULARY) in shapes
    grouped = [results[0] for name, results in calls if "grouped_mm" in name]
    assert {shape[0] for shape in grouped if len(shape) == 2} == {top_k * tokens}
    assert any("fused_adamw" in name for name, _ in calls)
    assert not any("convolution" in name for name, _ in calls)


@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4"])
def test_a_larger_image_takes_no_more_operations(kind, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmkit.parallel.cpu_kernels.WORTHWHILE_LENGTHS", ())  # Text, in up to 8 blocks.

    def operations(side):
        image = noise_image(tmp_path / f"{side}.png", side, side)
        data = write_jsonl(tmp_path / f"{side}.jsonl", [chat("<image>?", "A.", images=[image])])
        whole_samples = ["model.overrides.text_config.attention_chunk_size=4096"] * (kind == "llama4")
        return len(one_step(*fine_tune(checkpoint(kind), data), "data.max_pixels=300000", *whole_samples)[3])

    assert operations(100) == operations(500)


@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4"])
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_frozen_tower_keeps_no_graph_gradient_or_optimizer_state(kind, recompute, checkpoint, chats):
    job = make_job(*fine_tune(checkpoint(kind), chats), "freeze=projector_only", f"train.recompute={recompute}")

    def check(grid):
        engine, outputs = Engine(job, grid, starting_weights(job), StepFunctions()), []
        optimizer = engine.prepare_training()
        engine.chunks[0].vision_model.register_forward_hook(lambda _, inputs, out: outputs.extend(tree_leaves(out)))
        engine.accumulate_gradients(next(iter(training_data(job).train_dataloader())).micro_batches)
        optimizer.step()
        assert outputs and not any(output.requires_grad for output in outputs)
        frozen = [placed.local for placed in engine.parameters if placed.key in job.frozen]
        assert not any(parameter.grad is not None or hasattr(parameter, "main_grad") for parameter in frozen)
        assert sum(each.local.numel() for each in optimizer.state_tensors()) == 3 * job.trainable_parameters
        assert optimizer.grad_norm > 0

    on_grid(job, check)


@pytest.mark.parametrize("layout", ["parallel.tp=1", "parallel.tp=2"])
def test_the_loss_is_the_same_in_chunks_of_three_tokens(layout, checkpoint, chats, monkeypatch):
    words = (*fine_tune(checkpoint("qwen3_vl_tied"), chats), layout)
    whole = measured(*words)
    monkeypatch.setattr(loss, "LOSS_CHUNK_ROWS", 1)
    monkeypatch.setattr("vlmkit.parallel.accelerator.Cpu.loss_chunk_entries", 3 * 512)
    assert_equal(measured(*words), whole)


def test_bf16_products_on_cpu_round_once_and_save_only_bf16(monkeypatch):
    monkeypatch.setattr("vlmkit.parallel.cpu_kernels._BLOCK_ENTRIES", 256)
    torch.manual_seed(0)
    ends = torch.tensor([5, 5, 16], dtype=torch.int32)
    cases = [
        (F.linear, [(16, 64), (40, 64), (40,)]),
        (lambda x, w: F.grouped_mm(x, w.mT, offs=ends), [(16, 64), (3, 40, 64)]),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), [(1, 2, 9, 16)] * 3),
    ]
    for function, shapes in cases:
        low = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
        high = [tensor.detach().float().requires_grad_() for tensor in low]
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t)
        with MultiplyInFp32(), hooks:
            output = function(*low)
            upstream = torch.randn_like(output)
            output.backward(upstream)
        expected = function(*high)
        expected.backward(upstream.float())
        for ours, theirs in zip([output, *(t.grad for t in low)], [expected, *(t.grad for t in high)], strict=True):
            assert ours.dtype == torch.bfloat16
            torch.testing.assert_close(ours.float(), theirs, rtol=0, atol=2**-7 * theirs.abs().max().item())
        assert all(tensor.dtype == torch.bfloat16 for tensor in saved if tensor.numel() > 18)
