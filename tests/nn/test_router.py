"""The router loss against its formula, and expert capacity."""

import pytest
import torch

from tests.support.commands import make_job, train_on_ranks
from tests.support.measuring import assert_equal, fine_tune, measured, on_grid
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.nn.moe import RowBalancedRouter
from vlmkit.verification import oracle
from vlmkit.verification.measure import gather_published, training_data

ROUTERS = {"qwen3_vl_moe": "mlp.gate", "llama4_maverick": "feed_forward.router"}


def switch_loss(logits, top_k, sigmoid):
    scores = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True) if sigmoid else logits.softmax(1)
    experts = logits.shape[1]
    load = torch.bincount(logits.topk(top_k).indices.flatten(), minlength=experts) / (len(logits) * top_k)
    return experts * (load * scores.mean(0)).sum()


@pytest.mark.parametrize("kind", ROUTERS)
def test_router_loss_is_each_rows_switch_loss_weighted_by_its_tokens(kind, checkpoint, chats):
    words = fine_tune(checkpoint(kind), chats)
    rows = [[0, 1], [2], [3, 4, 5]]

    def ours(coefficient):
        job = make_job(*words, f"model.router_loss={coefficient}")

        def step(grid):
            data, engine = training_data(job), Engine(job, grid, starting_weights(job), StepFunctions())
            optimizer, reader = engine.prepare_training(), data.train_corpus.reader()
            encoded = [[data.encoder.encode_sample(cook_record(reader[number])) for number in row] for row in rows]
            totals = engine.accumulate_gradients([data.encoder.batch(encoded[:2]), data.encoder.batch(encoded[2:])])
            return totals.router_loss, gather_published(optimizer.gradients(), job.architecture.weights)

        return on_grid(job, step)[0]

    job, model = make_job(*words), oracle.load_oracle(checkpoint(kind))
    data, seen = training_data(job), []
    routers = {name: module for name, module in model.named_modules() if name.endswith(ROUTERS[kind])}
    for module in routers.values():
        module.register_forward_hook(lambda router, inputs, _: seen.append(inputs[0] @ router.weight.T))
    total, tokens, experts = 0, 0, job.architecture.decoder.experts
    for row in rows:
        seen.clear()
        for number in row:
            oracle.oracle_logits(model, data.encoder.processor, cook_record(data.train_corpus.reader()[number]))
        by_layer = [torch.cat(seen[layer :: len(routers)]) for layer in range(len(routers))]
        total += sum(
            len(logits) * switch_loss(logits, experts.top_k, experts.score == "sigmoid") for logits in by_layer
        )
        tokens += len(by_layer[0])
    (total / tokens).backward()

    (logged, with_loss), (_, without) = ours(5), ours(0)
    assert logged == pytest.approx((total / tokens).item(), rel=1e-5)
    for name, router in routers.items():
        added = with_loss[f"{name}.weight"][0] - without[f"{name}.weight"][0]
        torch.testing.assert_close(added, 5 * router.weight.grad, rtol=0, atol=5e-4 * router.weight.grad.abs().max())


def test_logged_router_loss_ignores_micro_batches_recompute_and_layout(checkpoint, chats):
    words = fine_tune(checkpoint("qwen3_vl_moe"), chats)
    plain = train_on_ranks(*words, "run.dir=a")
    other = train_on_ranks(
        *words, "run.dir=b", "train.micro_batch=2", "train.recompute=full", "parallel.tp=2", "parallel.pp=2"
    )
    assert [line["aux_loss"] for line in other] == pytest.approx([line["aux_loss"] for line in plain], rel=1e-5)


@pytest.mark.parametrize("pad", ["false", "true"])
def test_capacity_for_every_token_changes_nothing(pad, checkpoint, chats):
    """Padding to capacity also pads each row with hundreds of tokens, which must not count in the router loss."""
    words = (*fine_tune(checkpoint("qwen3_vl_moe"), chats), "model.router_loss=0.1", "data.max_sample_length=200")
    limited = measured(*words, "model.capacity_factor=4", f"model.pad_to_capacity={pad}", "parallel.ep=2")
    assert_equal(limited, measured(*words))


@pytest.mark.parametrize("pad", ["false", "true"])
def test_each_expert_keeps_its_real_tokens_up_to_capacity(pad, checkpoint, chats):
    limits = ("model.capacity_factor=0.25", f"model.pad_to_capacity={pad}", "data.max_sample_length=256")
    job = make_job(*fine_tune(checkpoint("llama4"), chats), *limits)

    def check(grid):
        engine, routed = Engine(job, grid, starting_weights(job), StepFunctions()), []
        router = next(module for module in engine.chunks[0].modules() if isinstance(module, RowBalancedRouter))
        router.register_forward_hook(lambda _, inputs, out: routed.append((inputs[0].squeeze(1), out[0])))
        batch = next(iter(training_data(job).train_dataloader())).micro_batches[0]
        engine.evaluate([batch])
        ((hidden, weights),) = routed
        wanted = torch.bincount((hidden[: batch.token_count] @ router.weight.T).argmax(1), minlength=4)
        capacity = -(-len(hidden) // 16)
        assert wanted.max() > capacity
        assert (weights[: batch.token_count] > 0).sum(0).tolist() == wanted.clamp(max=capacity).tolist()
        assert not weights[batch.token_count :].any()

    on_grid(job, check)
