"""A checkpoint saved under one layout goes on under any other."""

import shutil

import pytest
import torch
from megatron.core import dist_checkpointing

from tests.support.commands import make_job, train_on_ranks
from tests.support.measuring import fine_tune, on_grid
from vlmkit.engine.engine import Engine
from vlmkit.engine.steps import StepFunctions
from vlmkit.parallel.cpu import tensors_pass_as_cuda
from vlmkit.weights.checkpoint import load_tensors


def figures(lines):
    return [line[key] for line in lines for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(
    ("kind", "saved", "resumed"),
    [
        ("qwen3_vl_moe", "parallel.tp=2 parallel.pp=2", ["parallel.ep=2", "parallel=single"]),
        ("llama4_maverick", "parallel.ep=2 parallel.cp=2 launcher.devices=4", ["parallel.tp=2 parallel.encoder_pp=1"]),
        ("qwen3_vl_tied", "parallel.pp=2 parallel.vpp=2 parallel.cp=2", ["parallel.tp=2 parallel.encoder_tp=1"]),
        ("mllama", "parallel.tp=2 parallel.encoder_tp=1", ["parallel.cp=3"]),
        ("smolvlm", "parallel.tp=2", ["parallel.tp=4", "parallel=single"]),  # Each pads the vocabulary otherwise.
    ],
)
def test_the_losses_after_a_resume_match_the_unbroken_run(kind, saved, resumed, checkpoint, chats):
    common = (*fine_tune(checkpoint(kind), chats), "train.steps=4", "checkpoint.every=2", "checkpoint.keep=9")
    unbroken = train_on_ranks(*common, *saved.split(), "run.dir=unbroken")
    for number, layout in enumerate(resumed):
        shutil.copytree("unbroken", f"resumed{number}", ignore=shutil.ignore_patterns("step_4"))
        lines = train_on_ranks(*common, *layout.split(), f"run.dir=resumed{number}")
        assert figures(lines) == pytest.approx(figures(unbroken), rel=1e-5)


def test_a_stage_with_nothing_to_train_saves_and_resumes(checkpoint, chats):
    common = (*fine_tune(checkpoint("llama4"), chats), "freeze=projector_only", "optim.schedule=constant")
    unbroken = train_on_ranks(*common, "run.dir=unbroken")
    train_on_ranks(*common, "parallel.pp=2", "train.steps=1")
    assert figures(train_on_ranks(*common, "parallel.pp=2", "parallel.ep=2")) == pytest.approx(
        figures(unbroken), rel=1e-5
    )


def test_megatrons_own_fully_reshardable_loader_reads_the_optimizer_state(checkpoint, chats):
    words = fine_tune(checkpoint("qwen3_vl_moe"), chats)
    train_on_ranks(*words, "launcher.devices=2")
    job = make_job(*words)

    def check(grid):
        engine = Engine(job, grid, None, StepFunctions())
        optimizer, folder = engine.prepare_training(), job.run.checkpoint(3)
        load_tensors(folder, optimizer.state_tensors())
        (megatron,) = optimizer.megatron.chained_optimizers
        with tensors_pass_as_cuda():
            wanted = megatron.sharded_param_state_fully_reshardable(engine.chunks[0].sharded_state_dict(), True, {})
        theirs = dist_checkpointing.load({"state": wanted}, str(folder))["state"]
        parameters = list(megatron.buffers[0].param_index_map)
        assert len(parameters) == len(job.architecture.weights)
        for number, parameter in enumerate(parameters):
            ours = megatron._get_main_param_and_optimizer_states(parameter)
            for name in ("param", "exp_avg", "exp_avg_sq"):
                assert torch.equal(theirs[number][name].flatten(), ours[name])

    on_grid(job, check)
