"""`tflops` and `mfu` in metrics.jsonl."""

import pytest

from tests.support.commands import make_job, train_on_ranks
from tests.support.measuring import fine_tune, on_grid
from tests.support.resources import flop_counter
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.verification.measure import training_data


@pytest.mark.parametrize(
    "layout",
    [
        "launcher.devices=2",
        pytest.param("parallel.tp=2 parallel.cp=2 train.recompute=full", marks=pytest.mark.exhaustive),
    ],
)
def test_the_ranks_rates_add_up_to_one_ranks_counted_flops(layout, checkpoint, chats):
    words = (*fine_tune(checkpoint("qwen3_vl_moe"), chats), "train.steps=1")
    alone = make_job(*words)

    def count(grid):
        engine = Engine(alone, grid, starting_weights(alone), StepFunctions())
        engine.prepare_training()
        with flop_counter() as counter:
            engine.accumulate_gradients(next(iter(training_data(alone).train_dataloader())).micro_batches)
        return counter.get_total_flops()

    (line,), ranks = train_on_ranks(*words, *layout.split()), make_job(*words, *layout.split()).layout.world
    assert line["tflops"] * 1e12 * line["step_seconds"] * ranks == pytest.approx(on_grid(alone, count)[0], rel=0.01)
    assert 0 < line["mfu"] < 1
