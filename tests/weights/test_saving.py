"""What a save holds in host memory."""

from pathlib import Path

import torch

from tests.support.commands import make_job
from tests.support.measuring import on_grid
from tests.support.resources import LiveBytes
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.runs.checkpoint_files import damage
from vlmkit.weights import checkpoint


def test_a_save_holds_one_files_tensors_at_a_time(monkeypatch):
    job, folder = make_job("recipe=demo"), Path("step_1")
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 1 << 18)

    def save(grid):
        engine = Engine(job, grid, starting_weights(job), StepFunctions())
        engine.prepare_training()  # Each weight is now a view of one buffer, which the writer copies as from a GPU.
        with LiveBytes() as live:
            live.note(engine.parameters[0].local)
            before = live.now
            checkpoint.save_checkpoint(folder, engine.parameters, {})
        assert live.peak - before < sum(placed.local.nbytes for placed in engine.parameters) / 3
        saved = checkpoint.SavedWeights(folder)
        for each in engine.parameters:
            assert all(torch.equal(saved.read(each.key)[b.slices], b.view(each.local)) for b in each.blocks)

    on_grid(job, save)
    assert len(list(folder.glob("__0_*"))) > 4 and damage(folder) is None
