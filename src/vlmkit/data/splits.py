"""Which sources, and which of their samples, the data keys give to training and to validation."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from vlmkit.base.errors import InputError
from vlmkit.config.schema import DataConfig
from vlmkit.data.cache import cached_folder
from vlmkit.data.corpus import Corpus, Member
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.index import load_index
from vlmkit.data.paths import may_have_splits
from vlmkit.data.readers.sources import DataSource, blended, find_sources

_SIDE = 32


def is_demo(data: DataConfig, split: str) -> bool:
    return not (data.train or data.blend or (split == "val" and data.val))


def given_splits(data: DataConfig) -> list[str]:
    """Those that the data commands read: the demo set does not stand in beside a user's own validation file."""
    return ["val"] if data.val and is_demo(data, "train") else ["train", "val"]


def split_sources(data: DataConfig, split: str) -> list[DataSource]:
    """`split` is "train" or "val". With `data.val_fraction`, both have the same sources."""
    if data.val_fraction:
        split = "train"
    if is_demo(data, split):
        return [DataSource(demo_file(split))]
    paths = {data.train: 1} if data.train else data.blend or {}
    if split == "val" and data.val:
        sources = find_sources(Path(data.val), "val") or _training_sources(data.val)
    elif split == "val":
        sources = [each for path in map(Path, paths) if may_have_splits(path) for each in find_sources(path, "val")]
    elif data.train:
        sources = _training_sources(data.train)
    else:
        sources = blended([(_training_sources(path), weight) for path, weight in paths.items()], "data.blend")
    root = Path(data.media_root) if data.media_root else None
    return [replace(source, media_root=source.media_root or root) for source in sources]


def _training_sources(path: str) -> list[DataSource]:
    if sources := find_sources(Path(path), "train"):
        return sources
    raise InputError(f"{path} has no train split; add one, or pick another with `split_part` in a metadataset")


def open_corpus(split: str, encoder: ChatTaskEncoder, say: Callable[[str], None]) -> Corpus | None:
    """Index a split's sources, without yet judging their problems."""
    data = encoder.data
    indexes = [load_index(source, encoder, say) for source in split_sources(data, split)]
    if data.val_fraction:
        return Corpus.part_of(indexes, data.val_fraction, held_out=split == "val")
    return Corpus([Member(index) for index in indexes]) if indexes else None


def demo_file(split: str) -> Path:
    """Return the JSONL of the "train" or "val" split of the 1,797 handwritten digits that scikit-learn ships.

    They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the
    UCI Machine Learning Repository, under CC BY 4.0. We enlarge them from 8 x 8 pixels and hold out every fifth.
    """
    return cached_folder("demo-digits-1", _write_demo) / f"{split}.jsonl"


def _write_demo(folder: Path) -> None:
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
