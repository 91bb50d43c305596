"""Our own backward passes against autograd's."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import make_job
from tests.support.measuring import fine_tune, on_grid
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import Loss, StepFunctions
from vlmkit.nn.elementwise import RMSNorm, rms_norm, swiglu
from vlmkit.nn.linear import linear
from vlmkit.parallel.cpu_kernels import BlockedCausalAttention
from vlmkit.verification.measure import training_data


def plain_swiglu(both, weights=1):
    return F.silu(both[:, :8]) * both[:, 8:] * weights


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
