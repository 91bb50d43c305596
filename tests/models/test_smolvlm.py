"""What SmolVLM alone has: tiles that a budget bounds, two model types, and three KV heads."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from tests.models.test_against_transformers import assert_logits_match
from tests.support.commands import make_job, train_on_ranks
from tests.support.data import encode_all, model_words
from tests.support.exports import export, their_chats, their_inputs, tiny
from tests.support.measuring import fine_tune
from tests.support.samples import chat, noise_image, write_jsonl
from tests.verification.test_verify import verified

TOKENS_PER_TILE = 4


@pytest.mark.parametrize(
    ("budget", "tiles"), [("null", [[5], [5, 5]]), (20, [[5], [1, 1]]), (19, [[1], [1, 1]]), (8, [[1], [1, 1]])]
)
def test_the_budget_bounds_the_tiles_of_a_sample(budget, tiles, checkpoint):
    thumbnail = noise_image("a.png", 28, 28)
    data = write_jsonl(Path("chats.jsonl"), [chat("q", "a", images=[thumbnail] * count) for count in (1, 2)])
    _, samples = encode_all(
        *model_words(checkpoint("smolvlm")), f"data.train={data}", f"data.max_image_tokens={budget}"
    )
    assert [[image.features // TOKENS_PER_TILE for image in sample.images] for sample in samples] == tiles


def test_an_exports_processor_sees_an_image_as_training_did(checkpoint):
    data = write_jsonl(Path("chats.jsonl"), [chat("<image>q", "a", images=[noise_image("a.png", 90, 200)])])
    words = (*fine_tune(checkpoint("smolvlm"), data), f"data.max_image_tokens={TOKENS_PER_TILE}")
    train_on_ranks(*words, "train.steps=1", "run.dir=run")
    export("run", "out")
    (sample,), (theirs,) = encode_all(*words)[1], their_chats(data)
    inputs = their_inputs(AutoProcessor.from_pretrained("out"), *theirs)
    assert inputs["pixel_values"].shape[1] == 1 and inputs["input_ids"][0].tolist() == sample.tokens.tolist()
    assert torch.equal(inputs["pixel_values"].flatten().sort()[0], sample.images[0].pixels.flatten().sort()[0])


def test_the_smolvlm_model_type(checkpoint, chats):
    folder = shutil.copytree(checkpoint("smolvlm"), Path("model").absolute())
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text().replace("idefics3", "smolvlm").replace("Idefics3", "SmolVLM"))
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["video_processor"] = {"video_processor_type": "SmolVLMVideoProcessor"}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    job = make_job(*fine_tune(folder, chats))
    assert job.config.model.architecture["model_type"] == "smolvlm"
    assert_logits_match(job)


@pytest.mark.exhaustive
def test_a_tile_whose_side_is_no_power_of_two(chats):
    """transformers then gives some patches the position of the one before."""
    sizes = [f"model.overrides.{key}" for key in ("vision_config={image_size:216,patch_size:8}", "scale_factor=3")]
    train_on_ranks(*tiny("smolvlm_256m", chats, *sizes))
    assert "transformers gives the run's within" in export("run", "out")


def test_three_tensor_ranks_split_nine_heads_and_pad_the_vocabulary():
    assert verified("recipe=smolvlm_256m", "parallel.tp=3", "freeze=none")["passed"]
