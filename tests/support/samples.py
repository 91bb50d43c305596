"""Small data files."""

import json

import numpy as np
from PIL import Image


def noise_image(path, height, width, seed=0):
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path


def chat(*texts, images=()):
    """A sample whose texts go to the user and the assistant in turn."""
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": messages, "images": [str(image) for image in images]}


def write_jsonl(path, samples):
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path
