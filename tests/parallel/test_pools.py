"""Data-parallel ranks that pool their towers' work take equal shares of it, and leave the step as it was."""

import functools
import itertools

import numpy as np
import pytest
import torch

from tests.support.commands import make_job
from tests.support.image_work import assert_same_losses, counted_run, write_shown
from tests.support.measuring import KINDS, assert_equal, fine_tune, measured, on_grid
from vlmkit.data.loader import Share
from vlmkit.data.order import RowPlan
from vlmkit.data.pools import Costs, has_room, pool_time, pooled
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.planning.layout import tower_pool
from vlmkit.verification.measure import training_data

POOLED = "train.pool_towers=true"
SHOWN = ["abc", "", "d", "a", "", "", "", "ee"]
one_rank = functools.cache(measured)


@pytest.fixture(scope="module")
def words(checkpoint, tmp_path_factory):
    """Two steps of four rows, with a router loss large enough that an error in it would show."""
    data, keys = write_shown(tmp_path_factory.mktemp("shown"), SHOWN), ("data.pack=false", "data.shuffle=false")
    return lambda kind: (*fine_tune(checkpoint(kind), data), *keys, "train.global_batch=4", "model.router_loss=0.1")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl_moe", "launcher.devices=4 parallel.ep=2 train.recompute=full"),
        ("mllama", "launcher.devices=2"),
        *(pytest.param(kind, "launcher.devices=2", marks=pytest.mark.exhaustive) for kind in KINDS if kind != "mllama"),
        *(
            pytest.param("llama4", f"launcher.devices=4 {layout}", marks=pytest.mark.exhaustive)
            for layout in ("parallel.tp=2", "parallel.cp=2", "parallel.pp=2", "parallel.tp=2 parallel.encoder_tp=1")
        ),
    ],
)
def test_losses_and_gradients_equal_one_ranks(kind, layout, words):
    job = make_job(*words(kind), *layout.split(), POOLED)
    assert tower_pool(job.config, job.architecture, job.layout) > 1
    assert_equal(measured(*words(kind), *layout.split(), POOLED, steps=2), one_rank(*words(kind), steps=2))


def test_each_rank_takes_an_equal_share_and_keeps_less_than_the_heaviest_did(words):
    def step(job, grid):
        engine, rows, kept = Engine(job, grid, starting_weights(job), StepFunctions()), [], {}
        engine.prepare_training()
        engine.chunks[0].vision_model.patch_embedding.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            engine.accumulate_gradients(next(iter(training_data(job).train_dataloader())).outlines)
        return *rows, sum(kept.values())

    jobs = [
        make_job(*words("qwen3_vl"), "launcher.devices=2", "train.global_batch=2", f"train.pool_towers={wish}")
        for wish in ("false", "true")
    ]
    (apart, together) = (np.array(on_grid(job, functools.partial(step, job))) for job in jobs)
    assert apart[1, 0] == 4 < apart[0, 0]  # A few blank patches.
    assert together[0, 0] == together[1, 0] == pytest.approx(apart[0, 0] / 2, abs=4)
    assert together[:, 1].max() < apart[:, 1].max()


def test_a_bad_image_that_another_rank_decodes_is_skipped_by_all(checkpoint, tmp_path):
    common = (*fine_tune(checkpoint("qwen3_vl"), write_shown(tmp_path, SHOWN)), "data.pack=false", "train.steps=2")
    common += ("data.on_error=skip", "data.max_skipped=1", "train.global_batch=4", "data.workers=1")
    content = (tmp_path / "a.png").read_bytes()
    (tmp_path / "a.png").write_bytes(content[:100] + bytes(200) + content[300:])
    assert_same_losses(counted_run(*common, "launcher.devices=2", POOLED), counted_run(*common))


@pytest.mark.parametrize("seed", range(20))
def test_pools_hold_each_hand_once_and_are_no_slower_than_by_text_alone(seed):
    rng = np.random.RandomState(seed)
    size, count = rng.choice([2, 4, 8]), rng.randint(2, 6)
    costs, hands = Costs(*rng.lognormal(size=(2, size * count))), [[[number]] for number in range(size * count)]
    found, by_text = pooled(hands, costs, size), [hands[place] for place in np.argsort(-costs.decoder)]
    slowest = lambda order: max(pool_time(pool, costs) for pool in itertools.batched(order, size))  # noqa: E731
    assert sorted(found) == hands and slowest(found) <= slowest(by_text)


def test_even_rows_are_not_pooled():
    plan, ones = RowPlan(np.full(64, 10), 10, seed=0, epochs=None), np.ones(64)
    assert Share(8, 1, 0, 8, costs=Costs(ones, ones)).with_pool_that_repays(8, plan).pool == 1
    assert Share(8, 1, 0, 8, costs=Costs(np.arange(64) % 2, ones)).with_pool_that_repays(8, plan).pool == 8
    assert has_room([[100, 0]], 50) and has_room([[100, 100]], 200) and not has_room([[100, 0], [100, 90]], 50)
