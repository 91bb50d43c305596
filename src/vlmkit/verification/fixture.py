"""What `verify` runs on: a small random Hugging Face checkpoint, and chats with images of odd sizes."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from vlmkit.data.cache import cached_folder
from vlmkit.job.job import Job
from vlmkit.weights.huggingface import to_published

_FORMAT = 2
# Height and width of each sample's images, and its exchanges.
_SAMPLES: list[tuple[list[tuple[int, int]], int]] = [
    ([(210, 230)], 1),
    ([], 2),
    ([(37, 101), (90, 33)], 2),
    ([], 1),
    ([(65, 97)], 3),
    ([], 1),
    ([(31, 29), (64, 64), (40, 130)], 1),
    ([], 3),
    ([(100, 100)], 1),
    ([], 2),
    ([], 1),
]
SEQ_LENGTH = 251  # Prime, so that no degree divides it.
ANSWER_TOKENS = 4
MAX_PIXELS = 224 * 224  # Kernels change their ways for a sequence of more than 128.


def fixture_folder(job: Job) -> Path:
    """Return a folder with `model/`, `chats.jsonl` and `pairs.jsonl`."""
    identity = json.dumps([_FORMAT, job.config.model.architecture, job.config.train.seed], sort_keys=True)

    def build(folder: Path) -> None:
        write_model(job, folder / "model")
        write_chats(folder, job.config.train.seed)

    return cached_folder(f"verify-{hashlib.sha256(identity.encode()).hexdigest()[:24]}", build, "a model for verify")


def write_model(job: Job, folder: Path) -> None:
    """Weights are scaled to keep activations near 1, so that every feature shows in the gradients."""
    architecture, generator = job.architecture, torch.Generator().manual_seed(job.config.train.seed)
    tensors: dict[str, torch.Tensor] = {}
    for weight in architecture.weights.values():
        spread = weight.shape[-1] ** -0.5 if len(weight.shape) > 1 else 0.1
        values = torch.randn(weight.shape, generator=generator) * spread + weight.mean
        tensors |= dict(zip(weight.published, to_published(weight, values), strict=True))
    folder.mkdir()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    encoder = architecture.task_encoder_class()
    processor = encoder.builtin_processor(architecture.tower)
    processor.save_pretrained(folder)
    tokens = architecture.prompt_format.token_settings
    ids = {key: processor.tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    config: dict[str, Any] = {**(job.config.model.architecture or {}), **ids}
    config["text_config"] = config["text_config"] | {"pad_token_id": processor.tokenizer.pad_token_id}
    (folder / "config.json").write_text(json.dumps(config))


def write_chats(folder: Path, seed: int) -> Path:
    random = np.random.RandomState(seed)

    def words() -> str:
        return "".join(random.choice(list("abcdefghij "), random.randint(2, 12))) + "."

    lines = []
    for number, (sizes, exchanges) in enumerate(_SAMPLES):
        names = [f"{number}_{place}.png" for place in range(len(sizes))]
        for name, size in zip(names, sizes, strict=True):
            Image.fromarray(random.randint(0, 256, (*size, 3), dtype=np.uint8)).save(folder / name)
        messages = [{"role": role, "content": words()} for _ in range(exchanges) for role in ("user", "assistant")]
        for place in range(len(sizes)):
            messages[2 * min(place, exchanges - 1)]["content"] += "<image>" + words()
        lines.append(json.dumps({"messages": messages, "images": names}) + "\n")
    (folder / "chats.jsonl").write_text("".join(lines))
    pairs = (json.dumps(json.loads(line) | {"rejected": f"No {words()}"}) + "\n" for line in lines)
    (folder / "pairs.jsonl").write_text("".join(pairs))
    return folder / "chats.jsonl"


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """In place of a job's own rewards, which would give all of a random model's answers the same."""
    return [sum(ids) % 7 for ids in completion_ids]
