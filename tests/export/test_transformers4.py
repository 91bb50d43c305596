"""Each kind of export gives the same logits under transformers 4.57, which runs in an environment of its own."""

import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from tests.support.checkpoints import FAMILIES
from tests.support.commands import train_on_ranks
from tests.support.exports import export, their_chats, their_inputs, their_model, tiny
from tests.support.measuring import fine_tune
from tests.support.parts import make_part
from tests.support.text_models import LLAMAS, byte_level_tokenizer, make_llama, sentencepiece_tokenizer

pytestmark = pytest.mark.transformers4

PYTHON = Path(__file__).parents[2] / ".venv-transformers4/bin/python"
GREY_LEVEL = 2 / 255  # Of normalised pixels.
ONE_STEP = ("train.steps=1", "train.global_batch=1", "run.dir=run")


@pytest.fixture(scope="module")
def transformers4():
    """Calls `run` of serve_transformers4.py. One process serves all tests, as its imports are slow."""
    assert PYTHON.exists(), "run `make test-transformers4`, which builds the environment"
    command = [PYTHON, Path(__file__).with_name("serve_transformers4.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(*arguments):
            torch.save(arguments, work := Path("work.pt").absolute())
            print(work, file=server.stdin, flush=True)
            assert server.stdout.readline() == "done\n"
            result = torch.load(work, weights_only=False)
            assert not isinstance(result, str), result
            return result

        assert server.stdout.readline().startswith("4.57.")
        yield run


@torch.no_grad()
def assert_same_logits(transformers4, chats):
    assert "transformers gives the run's within" in export("run", "out")
    model, processor = their_model("out"), AutoProcessor.from_pretrained("out")
    samples = [(messages, [image.convert("RGB") for image in images]) for messages, images in their_chats(chats)][:3]
    expected = [their_inputs(processor, *sample) for sample in samples]
    # Version 4 resizes these two families' images with Pillow and 5 with torchvision, and they round otherwise.
    resizes_alike = model.config.model_type not in ("mllama", "idefics3")
    shared = [{} if resizes_alike else {"pixel_values": inputs.get("pixel_values")} for inputs in expected]
    found = transformers4(Path("out").absolute(), samples, shared)
    for inputs, (their_own, logits) in zip(expected, found, strict=True):
        assert torch.equal(their_own["input_ids"], inputs["input_ids"])
        if "pixel_values" in inputs:
            assert (their_own["pixel_values"] - inputs["pixel_values"]).abs().mean() < GREY_LEVEL
        difference = (logits - model(**inputs, use_cache=False).logits[0]).abs().max()
        print(f"largest difference {difference:.1e}")
        assert difference < 1e-4


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if not kind.startswith(("qwen3_5", "gemma4"))])
def test_a_tuned_model(kind, transformers4, checkpoint, chats):
    train_on_ranks(*fine_tune(checkpoint(kind), chats), *ONE_STEP, "data.max_pixels=9000")
    assert_same_logits(transformers4, chats)


@pytest.mark.parametrize(
    "recipe",
    ["demo", "qwen3_vl_2b", "qwen3_vl_30b_a3b", "llama4_omni_8b", "llama4_maverick", "mllama_11b", "smolvlm_256m"],
)
def test_a_model_with_no_base(recipe, transformers4, chats):
    train_on_ranks(*tiny(recipe, chats))
    assert_same_logits(transformers4, chats)


@pytest.mark.parametrize(
    ("settings", "tokenizer"), [("tied", byte_level_tokenizer), ("llama3", sentencepiece_tokenizer)]
)
def test_a_llama_language_part(settings, tokenizer, transformers4, checkpoint, chats, tmp_path):
    language = make_llama(tmp_path / "llama", tokenizer(), **LLAMAS[settings])
    parts = (f"model.language_from={language}", f"model.vision_from={checkpoint('llama4')}")
    train_on_ranks(*fine_tune("null", chats), *parts, *ONE_STEP)
    assert_same_logits(transformers4, chats)


@pytest.mark.parametrize(("tower", "decoder"), [("siglip", "qwen3"), ("clip", "llama")])
def test_a_llava(tower, decoder, transformers4, chats, tmp_path):
    parts = (
        f"model.{key}_from={make_part(kind, tmp_path / kind)}"
        for key, kind in (("vision", tower), ("language", decoder))
    )
    train_on_ranks(*fine_tune("null", chats), *parts, *ONE_STEP)
    assert_same_logits(transformers4, chats)
