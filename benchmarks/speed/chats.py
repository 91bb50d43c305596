"""The benchmark's data: chats of log-normal length, about JPEGs of mixed sizes."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

_WORDS = ["the", "a", "red", "sign", "shows", "two", "people", "near", "an", "old", "bridge", "with", "words"]
_ANSWER_SHARE = 0.45  # Of the text. With image tokens and headers, about a third of all tokens.


def write_chats(folder: Path, samples: int, per_step: int, median: int, longest_side: int) -> Path:
    """`median` is in characters. A step's samples go from long to short, which spares the peers padding."""
    rng, chats = random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(samples):
        length, exchanges = min(5 * median, rng.lognormvariate(0, 0.7) * median), rng.choice([1, 1, 2, 3])
        images = [_photo(folder / f"{number}-{each}.jpg", rng, longest_side) for each in range(1 + (number % 8 == 3))]
        messages = [
            {"role": role, "content": _text(rng, length * share / exchanges)}
            for _ in range(exchanges)
            for role, share in (("user", 1 - _ANSWER_SHARE), ("assistant", _ANSWER_SHARE))
        ]
        messages[0]["content"] = "<image>" * len(images) + messages[0]["content"]
        chats.append((number // per_step, -length, json.dumps({"messages": messages, "images": images})))
    (folder / "chats.jsonl").write_text("".join(f"{line}\n" for *_, line in sorted(chats)))
    return folder / "chats.jsonl"


def write_prompts(folder: Path, samples: int, longest_side: int, in_pairs: bool) -> Path:
    """One image and a short question each, with short answers where they are `in_pairs`."""
    rng, rows = random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(samples):
        row = {
            "prompt": _text(rng, 60),
            "images": [_photo(folder / f"{number}.jpg", rng, longest_side, longest_side // 2)],
        }
        rows.append(
            row | ({"chosen": f"Yes, {_text(rng, 15)}", "rejected": f"No, {_text(rng, 15)}"} if in_pairs else {})
        )
    (folder / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / "chats.jsonl"


def _text(rng: random.Random, characters: float) -> str:
    return " ".join(rng.choices(_WORDS, k=max(1, round(characters / 4.8))))


def _photo(path: Path, rng: random.Random, longest_side: int, shortest_side: int | None = None) -> str:
    """Smooth noise, which compresses and decodes as a photograph does."""
    size = [rng.randint(shortest_side or longest_side // 6, longest_side) for _ in range(2)]
    coarse = np.random.RandomState(rng.randrange(1 << 30)).randint(0, 256, (24, 24, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((size[0], size[1]), Image.Resampling.BICUBIC).save(path, quality=90)
    return str(path)
