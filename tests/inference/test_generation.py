"""Generated tokens, with transformers' `generate` on one prompt at a time as the oracle."""

import pytest
import torch
import transformers
from PIL import Image

from tests.support.measuring import KINDS
from tests.support.ranks import run_alone
from tests.support.samples import chat, noise_image
from vlmkit.training.loading import load_model
from vlmkit.verification.oracle import load_oracle

NEW_TOKENS = 40  # The Llama 4 fixtures have chunks of 32 tokens, and a temperature floor of 8.


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    one, two, three = (
        noise_image(folder / f"{n}.png", *size, n) for n, size in enumerate([(40, 50), (50, 130), (110, 100)])
    )
    return [
        chat("Hi"),
        chat("<image>What is this?", images=[two]),
        chat("Compare <image> with <image><image>.", images=[one, three, two]),
        chat("A longer question, with no image in it at all.", "An answer.", "And now <image>?", images=[one]),
        chat("<image>First.", "Fine.", "<image>Second.", images=[three, one]),
    ]


def their_tokens(folder, samples, limit=NEW_TOKENS):
    model, processor, answers = load_oracle(folder), transformers.AutoProcessor.from_pretrained(folder), []
    for sample in samples:
        messages = []
        for message in sample["messages"]:
            first, *rest = message["content"].split("<image>")
            content = [first, *(part for text in rest for part in (None, text))]
            parts = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in content]
            messages.append({"role": message["role"], "content": parts})
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        images = [Image.open(path) for path in sample["images"]]
        inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
        answers.append(generated(model, inputs, limit))
    return answers


def generated(model, inputs, limit):
    output = model.generate(**inputs.to(torch.float32), max_new_tokens=limit, do_sample=False)
    tokens, ends = output[0, inputs["input_ids"].shape[1] :].tolist(), model.generation_config.eos_token_id
    return tokens[:-1] if tokens[-1] in (ends if isinstance(ends, list) else [ends]) else tokens


def our_tokens(model, samples, **options):
    return [answer.tokens for answer in model.generate(samples, **{"max_new_tokens": NEW_TOKENS} | options)]


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_those_of_transformers_alone_and_in_a_batch(kind, checkpoint, prompts):
    folder = checkpoint(kind)

    def check():
        model, expected = load_model(str(folder)), their_tokens(folder, prompts)
        assert sum(len(tokens) == NEW_TOKENS for tokens in expected) >= 3
        assert our_tokens(model, prompts, batch_size=1) == expected
        assert our_tokens(model, prompts, batch_size=5) == expected

    run_alone(check)
