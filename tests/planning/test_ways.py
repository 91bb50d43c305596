"""One card: what fits it, and the ways to fit that the plan, a refusal and a failed run give."""

import json
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from tests.support.commands import vlmkit
from vlmkit.base.errors import InputError
from vlmkit.base.hardware import Gpu
from vlmkit.config.compose import compose
from vlmkit.planning import devices
from vlmkit.planning.devices import GPUS, known_gpu
from vlmkit.planning.estimate import planner_of
from vlmkit.resolve import fit, machine
from vlmkit.resolve.defaults import SampleSizes
from vlmkit.resolve.plan import plan
from vlmkit.resolve.settle import resolve, settle
from vlmkit.resolve.ways import ways_after_running_out

ONE_CARD = ("parallel=single", "launcher.nodes=1", "launcher.devices=1", "data.seq_length=4096", "model.backend=torch")
KEEPING = {"train.recompute", "train.micro_batch", "optim.offload"}


def of_a_folder():
    """One that has the shape of Qwen3-VL 2B."""
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(
        json.dumps(settle(["recipe=qwen3_vl_2b"], for_plan=True).config.model.architecture)
    )
    return ["model.pretrained=model"]


def without_recipe(*words):
    words = [*of_a_folder(), "data.seq_length=2048", "train.global_batch=4", *words]
    fit.check_fit(job := settle(words), words, settle)
    return job.config


@pytest.fixture
def card(monkeypatch):
    def install(name, memory, capability=9.0):
        for module in (devices, fit, machine):
            monkeypatch.setattr(module, "visible_gpus", lambda: (Gpu(name, memory << 30, capability),))
        monkeypatch.setattr(fit, "host_memory", lambda: 64 << 30)

    return install


@pytest.mark.parametrize(("recipe", "gpu"), [("qwen3_vl_8b", "16GB"), ("qwen3_vl_32b", "48GB")])
def test_four_bits_fit_a_card_that_lora_does_not(recipe, gpu):
    words = [f"recipe={recipe}", *ONE_CARD, "train.recompute=full", f"plan.gpu={gpu}"]
    assert plan([*words, "peft=qlora"])["fits"] and not plan([*words, "peft=lora"])["fits"]


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ("recipe=qwen3_vl_2b plan.gpu=48GB train.micro_batch=2", "train.micro_batch=1 train.recompute=selective"),
        ("recipe=qwen3_vl_2b plan.gpu=24GB", "train.recompute=selective optim.offload=true"),
        ("recipe=qwen3_vl_8b plan.gpu=24GB", "peft=lora train.recompute=full"),
        ("recipe=qwen3_vl_8b plan.gpu=16GB peft=lora", "peft.method=qlora train.recompute=full"),
        ("recipe=qwen3_vl_8b plan.gpu=16GB model.backend=te", "peft=qlora model.backend=torch train.recompute=full"),
        (
            "recipe=qwen3_vl_8b plan.gpu=24GB objective=grpo objective.beta=0.04 objective.rewards=cer",
            "peft=qlora train.recompute=full",
        ),
    ],
)
def test_each_way_fits_as_pasted_and_those_that_keep_the_result_come_first(words, first):
    words = [*ONE_CARD, *words.split()]
    ways = plan(words)["ways"]
    assert ways[0]["overrides"] == first.split()
    assert (kinds := [way["keeps_result"] for way in ways]) == sorted(kinds, reverse=True)
    for way in ways:
        assert way["keeps_result"] == ({word.partition("=")[0] for word in way["overrides"]} <= KEEPING)
        pasted = plan([*words, *way["overrides"]])
        assert pasted["fits"] and pasted["peak_bytes"] == way["peak_bytes"] and not pasted["ways"]


def test_a_small_card_is_offered_shorter_rows_with_fewer_image_tokens():
    words = ["recipe=qwen3_vl_8b", *ONE_CARD, "plan.gpu=10GB"]
    (way,) = plan(words)["ways"]
    assert "peft=qlora" in way["overrides"] and any("data.max_image_tokens" in word for word in way["overrides"])
    assert plan([*words, *way["overrides"]])["fits"]


def test_without_a_recipe_offloading_is_taken_and_lora_is_only_offered(card):
    card("NVIDIA GeForce RTX 4090", 24)
    config = without_recipe()
    assert config.optim.offload and config.peft.method == "none"
    card("NVIDIA RTX A6000", 48)
    assert not without_recipe().optim.offload
    card("A GPU", 12)
    with pytest.raises(InputError, match="change what is learned:\n  peft=lora"):
        without_recipe()


def test_a_recipe_for_several_gpus_is_offered_ways_to_run_on_one(card):
    card("A GPU", 16)
    with pytest.raises(InputError, match=r"(?s)needs 2 GPUs.*\n  (parallel=auto peft=qlora[^\n]*)") as refusal:
        resolve(compose(["recipe=qwen3_vl_8b"]), download=False)
    way = next(line for line in str(refusal.value).splitlines() if "qlora" in line)
    assert resolve(compose(["recipe=qwen3_vl_8b", *way.split()]), download=False).quantized


def test_offloading_needs_room_on_the_host(card, monkeypatch):
    card("NVIDIA GeForce RTX 4090", 24)
    monkeypatch.setattr(fit, "host_memory", lambda: 30 << 30)
    with pytest.raises(InputError, match=r"optim.offload needs 30\.9 GiB of host memory"):  # 23.8 are its state.
        without_recipe()


def test_a_card_with_no_bf16_trains_in_fp32(card):
    assert settle(["recipe=qwen3_vl_2b", *ONE_CARD, "plan.gpu=t4"], for_plan=True).config.train.precision == "fp32"
    card("Tesla T4", 15, 7.5)
    assert without_recipe("peft=qlora").train.precision == "fp32"


def test_a_card_that_cuda_13_has_dropped_is_refused(card, monkeypatch):
    card("Tesla V100-SXM2-16GB", 16, 7.0)
    monkeypatch.setattr(metadata, "requires", lambda name: ["nvidia-cudnn-cu13"])
    with pytest.raises(InputError, match=r"dropped the Tesla V100.*CUDA 12\.6"):
        without_recipe("peft=qlora")
    monkeypatch.setattr(metadata, "requires", lambda name: ["nvidia-cudnn-cu12"])
    assert without_recipe("peft=qlora").train.precision == "fp32"


def test_large_photos_are_offered_fewer_image_tokens(card):
    card("A GPU", 6)
    words = [*of_a_folder(), "peft=qlora"]
    photos = SampleSizes(np.full(100, 16_000), np.full(100, 15_900))
    with pytest.raises(InputError, match=r"change what is learned:\n  data.seq_length=\d+ data.max_image_tokens="):
        resolve(compose(words), download=False, measure=lambda job: photos)


def test_after_running_out_a_command_with_no_recipe_does_not_spend_what_a_way_saves(card):
    def tensors(job):
        return planner_of(job, devices.device_of(job.config)).estimate(job.layout, job.config.train.recompute).tensors

    card("A GPU", 80)
    failed = settle(words := [*of_a_folder(), "data.seq_length=16384", "train.global_batch=4"])
    pasted = [line.split() for line in ways_after_running_out(failed) if line.startswith("  ")]
    assert pasted and all(tensors(settle([*words, *way])) <= 0.8 * tensors(failed) for way in pasted)


def test_common_cards_are_known_as_nvidia_smi_names_them():
    names = {"NVIDIA GeForce RTX 4090": "rtx4090", "NVIDIA RTX A6000": "a6000", "Tesla T4": "t4", "NVIDIA L4": "l4"}
    assert {name: known_gpu(name) for name in names} == {name: GPUS[key] for name, key in names.items()}
    assert devices.named_gpu("RTX 4090") == devices.named_gpu("rtx_4090") == GPUS["rtx4090"]
    assert not known_gpu("NVIDIA GeForce RTX 4090 Laptop GPU")


class RunsOut(Callback):
    def on_train_batch_start(self, *_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_running_out_in_a_step_ends_with_the_ways():
    outcome = vlmkit("train", "recipe=demo", f"callbacks.out._target_={__name__}.RunsOut")
    assert outcome.status == 1 and "Traceback" not in outcome.err
    assert "To fit with the same result, add one of:\n  train.micro_batch=1\n" in outcome.err
