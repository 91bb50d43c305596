"""Prompts, and what transformers generates for each of them alone."""

import re

import av
import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.support.samples import chat, noise_image
from vlmkit.verification.oracle import load_oracle


def write_prompts(folder):
    """With no image, one and several, in one turn and in more."""
    sizes = [(40, 50), (50, 130), (110, 100)]
    one, two, three = (noise_image(folder / f"{n}.png", *size, seed=n) for n, size in enumerate(sizes))
    return [
        chat("Hi"),
        chat("Compare <image> with <image><image>.", images=[one, three, two]),
        chat("<image>What is this?", images=[two]),
        chat("A longer question, with no image in it at all.", "An answer.", "And now <image>?", images=[one]),
        chat("<image>First.", "Fine.", "<image>Second.", images=[three, one]),
    ]


def their_inputs(processor, sample):
    messages = []
    for message in sample["messages"]:
        pieces = enumerate(re.split("<(image|video)>", message["content"]))
        parts = [{"type": piece} if place % 2 else {"type": "text", "text": piece} for place, piece in pieces if piece]
        messages.append({"role": message["role"], "content": parts})
    media = {"images": [Image.open(path) for path in sample["images"]] or None}
    if videos := [_frames(path) for path in sample.get("videos", [])]:
        media |= {"videos": videos, "video_metadata": [VideoMetadata(len(each), fps=10) for each in videos]}
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return processor(text=[text], **media, add_special_tokens=False, return_tensors="pt").to(torch.float32)


def their_tokens(folder, samples, limit):
    """Greedy, and without the token that ends an answer."""
    model, processor, answers = load_oracle(folder), transformers.AutoProcessor.from_pretrained(folder), []
    ends = np.ravel(model.generation_config.eos_token_id).tolist()
    ends.append(getattr(processor.tokenizer, "eot_token_id", ends[0]))  # Gemma's.
    for sample in samples:
        inputs = their_inputs(processor, sample)
        output = model.generate(**inputs, max_new_tokens=limit, do_sample=False, eos_token_id=ends)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(tokens[:-1] if tokens[-1] in ends else tokens)
    return answers


def _frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])
