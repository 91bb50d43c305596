import torch

from tests.support.commands import make_job, train_on_ranks
from tests.support.runs import assert_same_tensors, saved_tensors, short_run
from vlmkit.engine.starting_weights import saved_weights


def test_one_process_reads_whole_tensors_that_several_ranks_saved(chats):
    words = short_run(chats, "run", "train.steps=1", "parallel.tp=2", "train.precision=bf16")
    train_on_ranks(*words)
    job = make_job(*words)
    stored, expected = saved_weights(job, job.run.checkpoint(1)), saved_tensors("run")
    found = {key: stored.read(key) for key in job.weights}
    assert not torch.distributed.is_initialized()
    assert {tensor.dtype for tensor in found.values()} == {torch.bfloat16}
    assert_same_tensors(found, {key: tensor for key, tensor in expected.items() if not key.startswith("optimizer.")})
