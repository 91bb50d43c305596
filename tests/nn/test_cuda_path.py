"""Whole steps on a fake GPU, at each family's real widths. No kernel runs; tests/support/fake_gpu.py has the rules."""

from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import make_job
from tests.support.fake_gpu import CUDA, on_fake_gpu
from tests.support.peaks import PEAK_TOLERANCE, full_row_words, planned_peak, take_two_steps
from tests.support.resources import LiveBytes
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.config.keys import with_keys
from vlmkit.data.batch import Segments
from vlmkit.engine.engine import Engine
from vlmkit.engine.steps import StepFunctions
from vlmkit.models.family import shallow
from vlmkit.nn.attention import attend
from vlmkit.resolve.settle import job_of
from vlmkit.verification.measure import training_data

# The head sizes of the decoder and the tower, and how many of the two decoder layers have experts.
FAMILIES = {
    "qwen3_vl_8b": (128, 72, 0),
    "qwen3_vl_30b_a3b": (128, 72, 2),
    "qwen3_5_35b_a3b": (256, 72, 2),
    "gemma4_e2b": (256, 64, 0),
    "gemma4_26b_a4b": (256, 72, 2),
    "llama4_maverick": (128, 88, 1),
    "mllama_11b": (128, 80, 0),
    "smolvlm_256m": (64, 64, 0),
    "llava_tune": (128, 72, 0),
}
WHOLE, LORA = "peft=none", "peft=lora peft.rank=4 peft.dropout=0.1"
SELECTIVE, FULL = "train.recompute=selective", "train.recompute=full"
SPLIT = "parallel.tp=2 parallel.sp=true parallel.encoder_tp=2"
USUAL = [
    ("qwen3_vl_30b_a3b", f"{WHOLE} parallel.ep=2 parallel.cp=2"),
    ("llama4_maverick", f"{LORA} freeze=vision {FULL}"),
    ("mllama_11b", f"{WHOLE} {SELECTIVE} {SPLIT}"),
    ("smolvlm_256m", f"{LORA} freeze=vision"),
    ("gemma4_e2b", f"{WHOLE} freeze=vision"),
]
OTHERS = [
    *((recipe, words) for recipe in FAMILIES for words in (f"{WHOLE} {FULL}", f"{LORA} {SELECTIVE}")),
    ("qwen3_vl_8b", f"{WHOLE} {SPLIT} launcher.devices=4 train.global_batch=2"),
    ("llama4_maverick", f"{WHOLE} {SPLIT} parallel.ep=2"),
]


def real_width_job(recipe, *words):
    image = noise_image(Path("image.png"), 210, 230)
    data = write_jsonl(Path("row.jsonl"), [chat("<image>What?", "Noise.", images=[image]), chat("Hi", "Hello.")])
    row = (f"data.train={data}", "data.pack=true", "data.seq_length=999", "data.max_pixels=50176", "train.steps=1")
    step = ("parallel=single", "freeze=none", "train.global_batch=1", "train.micro_batch=1", "train.recompute=none")
    config = (job := make_job(f"recipe={recipe}", "train.precision=bf16", *row, *step, *words)).config
    keys = {"model.pretrained": None, "model.architecture": shallow(config.model.architecture, config.parallel)}
    return job_of(with_keys(config, keys), job.task)


@pytest.mark.parametrize(
    ("recipe", "words"), [*USUAL, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in OTHERS)]
)
def test_a_step_stays_on_the_device_within_its_kernels_limits_and_waits_only_to_count_experts_tokens(recipe, words):
    job, (text_head, tower_head, expert_layers) = real_width_job(recipe, *words.split()), FAMILIES[recipe]

    def step(grid, gpu):
        engine = Engine(job, grid, None, StepFunctions())
        optimizer = engine.prepare_training()
        batches = next(iter(training_data(job).train_dataloader())).micro_batches
        assert len(batches) == 1 and len(batches[0].image_slots)
        gpu.waits.clear()
        engine.accumulate_gradients(batches)
        optimizer.step()
        assert {(each.local.device, each.local.dtype) for each in engine.parameters} == {(CUDA, torch.bfloat16)}
        in_fp32 = [*optimizer.gradients(), *optimizer.state_tensors()]
        assert {(each.local.device, each.local.dtype) for each in in_fp32} == {(CUDA, torch.float32)}
        assert optimizer.updates == 1
        return gpu.calls, gpu.attention_heads, gpu.waits

    calls, heads, waits = on_fake_gpu(job, step)
    decoder = job.architecture.decoder
    sees_images_whole = decoder.cross_layers or any(each.two_way_images for each in decoder.attentions)
    to_images = {(text_head, False)} if sees_images_whole else set()
    assert heads == {(text_head, True), (tower_head, False), *to_images}
    assert calls["_varlen_attn_backward"] >= 2 and calls["_fused_adamw_"]
    assert bool(calls["_grouped_mm"]) == bool(expert_layers)
    assert calls["addmm.dtype_out"], "bf16 weight gradients are added in place"
    passes = 1 if job.config.train.recompute == "none" else 2
    passes *= job.layout.ep * job.layout.etp > 1  # Only an exchange needs the counts on the host.
    in_schedule = Counter(file for file, is_in_schedule in waits if is_in_schedule)
    assert in_schedule == Counter({"token_dispatcher.py": expert_layers * passes})
    assert len(waits) - in_schedule.total() <= 3, waits  # For the loss, the experts' loads and the gradient's norm.


@pytest.mark.parametrize(
    ("dtype", "head_size", "capability", "kernels_dtype"),
    [
        (torch.float32, 128, (9, 0), torch.float32),
        (torch.bfloat16, 36, (9, 0), torch.bfloat16),
        (torch.bfloat16, 512, (9, 0), torch.bfloat16),
        (torch.bfloat16, 128, (7, 5), torch.float32),
    ],
)
def test_what_flash_attention_cannot_take_goes_to_sdpa_in_a_form_that_needs_no_score_matrix(
    dtype, head_size, capability, kernels_dtype
):
    def check(grid, gpu):
        query, key = (torch.empty(10, heads, head_size, device=CUDA, dtype=dtype) for heads in (4, 2))
        samples = Segments.of([3, 3, 4]).to(CUDA)
        with mock.patch.object(F, "scaled_dot_product_attention", side_effect=lambda query, *_, **__: query) as sdpa:
            output = attend(query, key, key, samples, samples, causal=True)
        assert (output.shape, output.dtype) == (query.shape, dtype)
        return [{(each.shape, each.dtype) for each in call.args} for call in sdpa.call_args_list]

    runs = on_fake_gpu(make_job("recipe=demo"), check, capability)
    assert runs == [{((2, 4, 3, head_size), kernels_dtype)}, {((1, 4, 4, head_size), kernels_dtype)}]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda low: low * torch.ones((), device=CUDA), "round this scale"),
        (lambda low: low[:2].index_add(0, torch.zeros(8, dtype=torch.int64, device=CUDA), low), "in any order"),
        (lambda low: low + torch.ones(8), "same device"),
        (lambda low: torch.distributed.all_reduce(torch.ones(1)), "no host tensor"),
    ],
)
def test_the_fake_gpu_refuses_what_a_real_one_would_get_wrong(mistake, message):
    def check(grid, gpu):
        with pytest.raises((AssertionError, RuntimeError), match=message):
            mistake(torch.empty(8, 8, device=CUDA, dtype=torch.bfloat16))

    on_fake_gpu(make_job("recipe=demo"), check)


@pytest.mark.exhaustive
@pytest.mark.parametrize("words", ["peft=none", "peft=lora", f"peft=none {FULL}"])
def test_the_planned_peak_is_that_of_the_cuda_path_on_a_full_row(words):
    job = make_job(*full_row_words(Path.cwd(), is_real=True), "parallel=single", "train.precision=bf16", *words.split())

    def measure(grid, gpu):
        with LiveBytes() as live:
            return take_two_steps(job, grid), live.peak

    counts, measured = on_fake_gpu(job, measure)
    planned = planned_peak(job, *counts, on_gpu=True)
    print(f"{words}, {counts[0]} tokens: {measured / 2**30:.2f} GiB, planned {planned / measured - 1:+.1%}")
    assert planned == pytest.approx(measured, rel=PEAK_TOLERANCE)
