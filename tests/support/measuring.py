"""Losses and gradients of real steps, on any number of ranks."""

import torch

from tests.support.commands import make_job
from tests.support.ranks import run_ranks
from vlmkit.parallel import groups
from vlmkit.verification.measure import compare_exactly, measure

DENSE = ("qwen3_vl", "qwen3_vl_tied", "mllama", "smolvlm", "qwen3_5", "gemma4", "gemma4_e")
MOE = ("qwen3_vl_moe", "llama4", "llama4_maverick", "qwen3_5_moe", "gemma4_moe")
KINDS = DENSE + MOE
CPU = torch.device("cpu")


def fine_tune(model, data):
    """The words of a short job. Rows are of a prime length, which no degree divides."""
    return (
        *("recipe=demo", f"model.pretrained={model}", f"data.train={data}", "launcher.devices=null"),
        *("data.seq_length=127", "data.max_sample_length=1024", "train.global_batch=2", "train.micro_batch=1"),
        *("train.steps=3", "optim.lr=1e-4", "optim.warmup=0", "eval.generate=false"),
    )


def on_grid(job, function, seconds=300):
    """Return `function(grid)` from each of the job's ranks."""
    return run_ranks(
        job.layout.world,
        lambda: function(groups.join(job.layout, CPU, seed=0)),
        seconds=seconds,
    )


def measured(*words, steps=3):
    job = make_job(*words)
    return on_grid(job, lambda grid: measure(job, grid, steps))[0]


def assert_equal(measurement, reference):
    """Equal as docs/verification.md defines it."""
    comparison = compare_exactly("", measurement, reference)
    assert comparison.passed, comparison
    assert measurement.gradients.keys() == reference.gradients.keys()
