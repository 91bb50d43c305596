"""Another trainer's YAML is answered with the recipe that means the same."""

from operator import attrgetter
from pathlib import Path

import pytest

from vlmkit.base.errors import InputError
from vlmkit.config.compose import compose

FILES = {
    "LLaMA-Factory": (
        "model_name_or_path: us/vl\nstage: sft\nfinetuning_type: lora\nlora_rank: 4\nlora_target: all\n"
        "dataset: mllm_demo,identity\ntemplate: qwen3_vl\ncutoff_len: 2048\nlearning_rate: 1e-4\nbf16: true\n"
        "num_train_epochs: 3.0\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 8\nval_size: 500\n",
        {"peft.rank": 4, "peft.alpha": 8, "peft.targets": ["all-linear"], "train.global_batch": 16, "train.epochs": 3},
        "dataset: mllm_demo,identity, template, val_size: 500",
    ),
    "ms-swift": (
        "model: us/vl\ntrain_type: full\ndataset: [us/cards]\nmax_length: 2048\nlearning_rate: 1.0e-4\n"
        "freeze_vit: false\nmax_steps: 9\nnum_train_epochs: 1\ndeepspeed: zero3\nlr_scheduler_type: polynomial\n",
        {"peft.method": "none", "freeze.vision": False, "train.steps": 9, "data.train": "hf://datasets/us/cards"},
        "deepspeed, lr_scheduler_type: polynomial",
    ),
    "axolotl": (
        "base_model: us/vl\nadapter: qlora\nlora_r: 32\nlora_target_modules: [q_proj]\nsequence_len: 2048\n"
        "datasets:\n- {path: chats.jsonl, type: chat_template}\nlearning_rate: 0.0001\n"
        "sample_packing: true\nwandb_name:\n",
        {"peft.method": "qlora", "peft.targets": ["q_proj"], "data.pack": True, "data.train": "chats.jsonl"},
        "datasets.type: chat_template",
    ),
}


@pytest.mark.parametrize("trainer", FILES)
def test_the_error_holds_a_recipe_that_composes_and_the_keys_with_no_match(trainer):
    content, expected, unmatched = FILES[trainer]
    Path("theirs.yaml").write_text(content)
    with pytest.raises(InputError, match=f"theirs.yaml: this is a config of {trainer}") as raised:
        compose(["recipe=theirs.yaml"])
    _, recipe, advice = str(raised.value).split("\n\n")
    assert advice.endswith(f"no match: {unmatched}")
    Path("ours.yaml").write_text(recipe)
    config = compose(["recipe=ours.yaml"]).config
    expected = expected | {"model.pretrained": "us/vl", "data.seq_length": 2048, "optim.lr": 1e-4}
    assert {key: attrgetter(key)(config) for key in expected} == expected
