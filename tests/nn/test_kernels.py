"""Our own backward passes against autograd's."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import make_job
from tests.support.measuring import CPU, fine_tune, on_grid
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import Loss, StepFunctions
from vlmkit.nn.elementwise import RMSNorm, activate_gated, gelu_tanh, rms_norm
from vlmkit.nn.linear import linear
from vlmkit.nn.rows import copied_rows, summed_rows
from vlmkit.parallel.accelerator import Cpu, Cuda, accelerator_of
from vlmkit.parallel.cpu_kernels import BlockedCausalAttention
from vlmkit.verification.measure import training_data


def plain_swiglu(both, weights=1, function=F.silu):
    return function(both[:, :8]) * both[:, 8:] * weights


def swiglu(*inputs):
    return activate_gated(F.silu, *inputs)


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (
            BlockedCausalAttention.apply,
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
            [(2, 4, 301, 16), (2, 2, 301, 16), (2, 2, 301, 16)],
        ),
        (lambda x, w: rms_norm(x + 3, w, 1e-2), lambda x, w: F.rms_norm(x + 3, [8], w, 1e-2), [(5, 3, 8), (8,)]),
        (lambda x, w: linear(swiglu(x), w), lambda x, w: F.linear(plain_swiglu(x), w), [(5, 16), (3, 8)]),
        (swiglu, plain_swiglu, [(5, 16), (5, 1)]),
        (lambda x: activate_gated(gelu_tanh, x), lambda x: plain_swiglu(x, function=gelu_tanh), [(5, 16)]),
    ],
)
def test_values_and_gradients(ours, theirs, shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = ours(*inputs), theirs(*inputs)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (found, expected)))


def test_a_linear_keeps_no_copy_of_a_norms_output_unless_it_was_changed():
    norm, weight, hidden = RMSNorm(8, 1e-5), torch.randn(3, 8, requires_grad=True), torch.randn(5, 8)
    for factor in (1, 2):
        normed, kept = norm(hidden), []
        if factor > 1:
            normed.mul_(factor)
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.shape) or t, lambda t: t):
            output = linear(normed, weight)
        assert (normed.shape in kept) == (factor > 1)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), weight)[0], normed.sum(0).expand(3, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_expert_with_no_tokens_gets_a_zero_gradient_though_the_kernel_writes_none(dtype, monkeypatch):
    def as_on_blackwell(left, right, offs, product=F.grouped_mm):
        result = product(left, right, offs=offs)
        if result.ndim == 3:
            result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return result

    monkeypatch.setattr(F, "grouped_mm", as_on_blackwell)
    rows, matrices = torch.ones(5, 8, dtype=dtype), torch.ones(5, 16, 8, dtype=dtype, requires_grad=True)
    linear(rows, matrices, ends=torch.tensor([0, 2, 2, 5, 5], dtype=torch.int32)).sum().backward()
    assert torch.equal(matrices.grad, torch.tensor([0, 2, 0, 3, 0], dtype=dtype).view(5, 1, 1).expand_as(matrices))


@pytest.mark.parametrize("accelerator", [Cpu(), Cuda()], ids=["cpu", "cuda"])
def test_copies_of_a_row_and_their_gradients_are_added_in_fp32(accelerator, monkeypatch):
    """The GPU's way runs here too. In bf16, 256 + 1 is 256."""
    monkeypatch.setattr("vlmkit.nn.rows.accelerator_of", lambda device: accelerator)
    index = torch.tensor([2, 0, 2, 2, 0, 2, 2])
    values = torch.tensor([256, 3, 1, 1, 4, 1, 1], dtype=torch.bfloat16).view(7, 1, 1).repeat(1, 2, 8).requires_grad_()
    sums = torch.tensor([7, 0, 260, 0], dtype=torch.bfloat16).view(4, 1, 1).repeat(1, 2, 8).requires_grad_()
    added, copied = summed_rows(values, index, 4), copied_rows(sums, index)
    assert torch.equal(added, sums) and torch.equal(torch.autograd.grad(copied, sums, values)[0], sums)
    assert torch.equal(copied, sums[index]) and torch.equal(torch.autograd.grad(added, values, sums)[0], sums[index])
    assert torch.equal(summed_rows(values[:0], index[:0], 4), torch.zeros_like(sums))


class FillsItsOwnBuffer(torch.autograd.Function):
    """What a Transformer Engine linear does under `fuse_wgrad_accumulation`."""

    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.inputs, ctx.weight = inputs, weight
        return F.linear(inputs, weight)

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.main_grad.addmm_(gradient.flatten(0, -2).T, ctx.inputs.flatten(0, -2))
        ctx.weight.grad_added_to_main_grad = True
        return gradient @ ctx.weight, torch.full_like(ctx.weight, torch.nan)


def test_a_module_that_fills_its_own_gradient_buffer_is_left_to_it(checkpoint, chats):
    job = make_job(*fine_tune(checkpoint("qwen3_vl"), chats))

    def fuse(model):
        module = model.language_model.decoder.layers[1].mlp.linear_fc2
        module.fuse_wgrad_accumulation = True
        module.forward = lambda inputs: (FillsItsOwnBuffer.apply(inputs, module.weight), None)

    def gradients(grid, transform):
        engine = Engine(job, grid, starting_weights(job), StepFunctions(model_transform=transform))
        optimizer = engine.prepare_training()
        engine.accumulate_gradients(next(iter(training_data(job).train_dataloader())).micro_batches)
        return {placed.key: placed.local for placed in optimizer.gradients()}

    on_grid(job, lambda grid: torch.testing.assert_close(gradients(grid, fuse), gradients(grid, None)))


def test_a_penalty_on_a_weight_adds_to_the_gradient_that_went_straight_into_the_buffer(checkpoint, chats):
    job = make_job(*fine_tune(checkpoint("qwen3_vl"), chats), "launcher.devices=2")

    def gradients(grid):
        strength = [0.0]

        def forward_step(model, batch):
            total = model(batch).total
            return Loss(total + strength[0] * weight.sum() if strength[0] else total)

        engine = Engine(job, grid, starting_weights(job), StepFunctions(forward_step=forward_step))
        optimizer, key = engine.prepare_training(), "language_model.decoder.layers.1.mlp.linear_fc2.weight"
        weight = next(placed.local for placed in engine.parameters if placed.key == key)
        batches, found = next(iter(training_data(job).train_dataloader())).micro_batches, []
        for strength[0] in (0.0, 1.0):
            totals = engine.accumulate_gradients(batches)
            found.append([placed.local.clone() for placed in optimizer.gradients() if placed.key == key])
        for plain, penalized in zip(*found, strict=True):
            torch.testing.assert_close(penalized, plain + 2 / totals.supervised_tokens)
        return len(found[0])

    assert sum(on_grid(job, gradients))


@pytest.mark.parametrize("rows", [1, 2, 3, 6, 15])
def test_a_sum_over_the_vocabulary_keeps_its_tiny_terms(rows):
    torch.manual_seed(0)
    gradient, weight = (3 * torch.randn(rows, 50_000)).softmax(dim=1), 1 + torch.randn(50_000, 64) / 10
    gradient[:, 0] = -0.5
    found = accelerator_of(CPU).long_product(gradient, weight)
    torch.testing.assert_close(found.double(), gradient.double() @ weight.double(), atol=5e-6, rtol=0)
