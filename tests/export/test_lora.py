"""The merged export, the adapter under peft and the live model give the same logits."""

import re
import warnings
from dataclasses import replace

import pytest
import torch
from peft import PeftModel

from tests.support.checkpoints import FAMILIES
from tests.support.commands import train_on_ranks, vlmkit
from tests.support.data import encode_all
from tests.support.exports import export, json_in, tensors_in, their_logits, their_model
from tests.support.measuring import fine_tune
from tests.support.ranks import run_alone
from tests.support.runs import short_run
from vlmkit import load_model
from vlmkit.parallel.groups import alone

LORA = ("peft=lora", "peft.rank=4", "peft.alpha=6", "optim.lr=3e-3", "optim.warmup=0", "train.steps=2")
USUAL = ("qwen3_vl_moe", "llama4_maverick")


@pytest.fixture(scope="module")
def few_chats(chats):
    """One image, none, and two."""
    (path := chats.with_name("few.jsonl")).write_text("".join(chats.read_text().splitlines(keepends=True)[:3]))
    return path


def live_logits(words):
    def compute():
        model, samples = load_model("run"), encode_all(*words)[1]
        generator, batches = model._generator, (model.encoder.batch([[each]]) for each in samples)
        with alone(generator.grid.layout, generator.grid.device), generator.evaluating():
            return [generator.chunks[0].eval()(replace(batch, labels=None)).numpy() for batch in batches]

    return [torch.from_numpy(logits) for logits in run_alone(compute)]


def distance(some, others):
    return max((one - other).abs().max().item() for one, other in zip(some, others, strict=True))


def assert_all_agree(words, chats):
    """Return the adapter's config."""
    words = (*words, "run.dir=run")
    train_on_ranks(*words)
    export("run", "merged", "--skip-logits")
    assert "peft gives the run's within" in export("run", "adapter", "--adapter")
    config, live = json_in("adapter", "adapter_config.json"), live_logits(words)
    base = their_model(config["base_model_name_or_path"])
    assert distance(their_logits(base, "adapter", chats), live) > 0.01
    with warnings.catch_warnings(action="error"):  # That is all that peft does about a missing tensor.
        adapted = their_logits(PeftModel.from_pretrained(base, "adapter"), "adapter", chats)
    merged = their_logits(their_model("merged"), "merged", chats)
    distances = distance(merged, live), distance(adapted, live), distance(merged, adapted)
    print(f"largest difference {max(distances):.1e}")
    assert max(distances) < 1e-4
    return config


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in USUAL else pytest.mark.exhaustive) for kind in FAMILIES]
)
def test_adapters_on_every_linear(kind, checkpoint, few_chats):
    config = assert_all_agree((*fine_tune(checkpoint(kind), few_chats), *LORA), few_chats)
    assert config["base_model_name_or_path"] == str(checkpoint(kind))
    before, after = tensors_in(checkpoint(kind)), tensors_in("merged")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    pairs = len(config["target_modules"]) + len(config.get("target_parameters", []))
    assert len(changed) == pairs and not any(
        "norm" in name or re.search("embed(?!_vision|ding_projection)", name) for name in changed
    )


@pytest.mark.parametrize(
    ("kind", "keys", "has_own_base"),
    [
        ("qwen3_vl_tied", "peft.targets=[v_proj] peft.modules_to_save=[embed_tokens,merger] peft.dropout=0.1", False),
        ("qwen3_vl_moe", "peft.targets=[up_proj] peft.dropout=0.1 parallel.ep=2", False),
        ("qwen3_vl_moe", "peft.targets=[q_proj] peft.modules_to_save=[experts,gate]", True),
        ("llama4", "peft.targets=[experts.down_proj] peft.modules_to_save=[lm_head,router]", False),
        ("llama4", "parallel.tp=2 parallel.pp=2", False),
        ("llama4", "peft.modules_to_save=[class_embedding,multi_modal_projector]", True),
        ("mllama", "peft.targets=[k_proj] peft.modules_to_save=[multi_modal_projector,lm_head]", False),
        ("qwen3_vl", "model.overrides.text_config.rms_norm_eps=0.01", True),
    ],
)
@pytest.mark.exhaustive
def test_some_targets_and_modules_that_train_whole(kind, keys, has_own_base, checkpoint, few_chats):
    config = assert_all_agree((*fine_tune(checkpoint(kind), few_chats), *LORA, *keys.split()), few_chats)
    assert (config["base_model_name_or_path"] != str(checkpoint(kind))) == has_own_base


@pytest.mark.exhaustive
def test_an_adapter_on_another_run_brings_its_base(small_run, few_chats, tmp_path):
    words = short_run(few_chats, "run", *LORA, f"model.pretrained={small_run}", "data.seq_length=512")
    assert assert_all_agree(words, few_chats)["base_model_name_or_path"] == str(tmp_path / "adapter/base")


@pytest.mark.exhaustive
def test_the_base_is_never_replaced_and_a_changed_one_is_noticed(small_run, few_chats):
    export(small_run, "base", "--skip-logits")
    train_on_ranks(*short_run(few_chats, "run", *LORA, "model.pretrained=base", "data.seq_length=512"))
    vlmkit("export", "run", "base", "--overwrite").refused("would replace the run's model.pretrained")
    export(small_run, "base", "--skip-logits", "--step", 2, "--overwrite")
    vlmkit("export", "run", "out").refused("/run/checkpoints/step_2 holds adapters for other base weights")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("precision", "other"), [("bf16", "fp32"), ("fp32", "bf16")])
def test_any_precision_on_an_fp32_base_passes_the_exports_own_checks(precision, other, checkpoint, few_chats):
    train_on_ranks(*fine_tune(checkpoint("qwen3_vl"), few_chats), *LORA, f"train.precision={precision}", "run.dir=run")
    for flags in ([], ["--adapter"], ["--dtype", other], ["--adapter", "--dtype", other]):
        assert "gives the run's within" in export("run", "out", "--overwrite", *flags)
