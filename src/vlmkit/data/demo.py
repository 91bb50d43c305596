"""The demo set: the 1,797 handwritten digits that scikit-learn ships, as PNG files and chats.

They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI
Machine Learning Repository, under CC BY 4.0. We enlarge them from 8 x 8 pixels and hold out every fifth.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from vlmkit.data.cache import cached_folder

_SIDE = 32


def demo_file(split: str) -> Path:
    """Return the JSONL of the "train" or "val" split."""
    return cached_folder("demo-digits-1", _write) / f"{split}.jsonl"


def _write(folder: Path) -> None:
    from sklearn.datasets import load_digits  # Takes a second to import, and is needed once.

    digits = load_digits()
    lines: dict[str, list[str]] = {"train": [], "val": []}
    (folder / "images").mkdir()
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = f"images/{index:04}.png"
        image = Image.fromarray(np.rint(255 - ink * (255 / 16)).astype(np.uint8))
        image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(folder / name)
        messages = [{"role": "user", "content": "<image>Which digit?"}, {"role": "assistant", "content": str(digit)}]
        lines["train" if index % 5 else "val"].append(json.dumps({"messages": messages, "images": [name]}) + "\n")
    for split, content in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(content))
