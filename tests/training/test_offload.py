"""`optim.offload` moves the optimizer's state, and changes nothing else."""

import pytest
import torch

from tests.nn.test_cuda_path import real_width_job
from tests.support.commands import train_on_ranks
from tests.support.fake_gpu import CPU, CUDA, on_fake_gpu
from tests.support.marks import rarely
from tests.support.runs import assert_same_tensors, saved_tensors, short_run, untimed
from vlmkit.engine.engine import Engine
from vlmkit.engine.steps import StepFunctions
from vlmkit.verification.measure import training_data


@pytest.mark.parametrize(
    "keys",
    [
        "train.precision=bf16 launcher.devices=2 train.micro_batch=1",
        rarely("train.precision=fp32"),
        rarely("recipe=qwen3_vl_30b_a3b parallel=single parallel.ep=2 parallel.pp=2 optim.vision_lr=1e-3"),
        rarely("peft=qlora train.precision=bf16"),
    ],
)
def test_losses_and_checkpoints_are_the_same_and_a_resume_may_switch_either_way(keys, data):
    def train(folder, steps, offload):
        more = ("eval.generate=false", "train.global_batch=2", "optim.clip=0.5", *keys.split())
        return train_on_ranks(*short_run(data, folder, *more, f"train.steps={steps}", f"optim.offload={offload}"))

    whole = train("whole", 4, False)
    train("switched", 1, True)
    train("switched", 2, False)
    assert untimed(train("switched", 4, True)) == untimed(whole)
    assert_same_tensors(saved_tensors("switched"), saved_tensors("whole"))


def test_on_a_gpu_the_state_is_on_the_host():
    job = real_width_job("smolvlm_256m", "peft=lora", "freeze=vision", "optim.offload=true")

    def step(grid, gpu):
        engine = Engine(job, grid, None, StepFunctions())
        optimizer = engine.prepare_training()
        engine.accumulate_gradients(next(iter(training_data(job).train_dataloader())).micro_batches)
        optimizer.step()
        assert {(each.local.device, each.local.dtype) for each in engine.parameters} == {(CUDA, torch.bfloat16)}
        assert {(each.local.device, each.local.dtype) for each in optimizer.state_tensors()} == {(CPU, torch.float32)}
        assert optimizer.updates == 1 and not gpu.calls["_fused_adamw_"]

    on_fake_gpu(job, step)
