"""The samples of one split, under one numbering, and which sources and samples the data keys give to it."""

import bisect
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import CHATS, Wanted
from vlmkit.config.schema import DataConfig
from vlmkit.data.cache import cached_folder
from vlmkit.data.conversation import Problem
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.fingerprints import lots_by_image
from vlmkit.data.index import SampleIndex, load_index
from vlmkit.data.order import WINDOW, Cursor, Quota, RowPlan
from vlmkit.data.paths import may_have_splits
from vlmkit.data.readers.sources import DataSource, blended, find_sources
from vlmkit.data.splits import held_out_bound

_PROBLEMS_SHOWN = 5
_SIDE = 32


def sample_lots(indexes: Sequence[SampleIndex], data: DataConfig) -> list[np.ndarray]:
    if data.val_by == "image":
        return lots_by_image([index.media() for index in indexes])
    return [index.lots() for index in indexes]


def nothing_to_train_on(fraction: float) -> InputError:
    return InputError(f"data.val_fraction={fraction} leaves nothing to train on; lower it, or add samples")


@dataclass(frozen=True)
class Member:
    index: SampleIndex
    numbers: np.ndarray | None = None  # Those of its samples that belong to the split; None is all.

    def own(self, by_sample: np.ndarray) -> np.ndarray:
        return by_sample if self.numbers is None else by_sample[self.numbers]


class Corpus:
    lost: frozenset[int] = frozenset()  # Samples that hold a place in a run's order, and can no longer be read.

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)
        lengths = [member.own(member.index.lengths()) for member in members]
        self.sizes = [len(each) for each in lengths]
        self.lengths = lengths[0] if len(lengths) == 1 else np.concatenate(lengths)  # [samples], in tokens
        self.bad_samples = sum(member.index.bad_samples for member in members)

    @classmethod
    def part_of(cls, indexes: Sequence[SampleIndex], data: DataConfig, held_out: bool) -> Self:
        """A sample's side depends on its content alone, or on its images'."""
        fraction, lots = data.val_fraction, sample_lots(indexes, data)
        bound = held_out_bound((int(each.min()) for each in lots if len(each)), fraction)
        held = [each < bound for each in lots]
        if all(each.all() for each in held) and any(map(len, held)):
            raise nothing_to_train_on(fraction)
        sides = [np.flatnonzero(each == held_out).astype(np.int32) for each in held]
        return cls([Member(index, numbers) for index, numbers in zip(indexes, sides, strict=True)])

    @functools.cached_property
    def draws(self) -> tuple[Quota, ...]:
        """An epoch of a blend has as many samples as its sources together, shared out by weight."""
        sources = [member.index.source for member in self.members]
        counts = [
            source.weight * len(self.lengths) if source.weight else source.repeats * size
            for source, size in zip(sources, self.sizes, strict=True)
        ]
        pairs = zip(self.sizes, counts, strict=True)
        return tuple(Quota(size, max(1, round(count)) if size else 0) for size, count in pairs)

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.draws).encode())
        for member in self.members:
            digest.update(member.index.digest.encode())
            digest.update(b"" if member.numbers is None else member.numbers.tobytes())
        return digest.hexdigest()

    @property
    def bad_share(self) -> float:
        usable = sum(member.index.usable_samples for member in self.members)
        return self.bad_samples / max(1, self.bad_samples + usable)

    @property
    def columns(self) -> list[str]:
        """The samples' own keys."""
        return [name for member in self.members for name in member.index.columns]

    def image_tokens(self) -> np.ndarray:
        return np.concatenate([member.own(member.index.image_tokens()) for member in self.members])

    def keys(self) -> np.ndarray:
        return np.concatenate([member.own(member.index.keys()) for member in self.members])

    def questions(self) -> np.ndarray:
        return np.concatenate([member.own(member.index.questions()) for member in self.members])

    def media(self) -> np.ndarray:
        """As `SampleIndex.media`, under the corpus's own numbers."""
        parts = []
        for member, start in zip(self.members, itertools.accumulate(self.sizes, initial=0), strict=False):
            media, numbers = member.index.media(), member.own(np.arange(member.index.usable_samples, dtype=np.uint64))
            media = media[np.isin(media[:, 0], numbers)]
            media[:, 0] = np.searchsorted(numbers, media[:, 0]) + start
            parts.append(media)
        return np.concatenate(parts)

    def reader(self) -> "CorpusReader":
        return CorpusReader(self)

    def problems(self) -> Iterator[Problem]:
        return itertools.chain.from_iterable(member.index.problems() for member in self.members)

    def count_rows(self, plan: RowPlan) -> int:
        """Counting means packing every epoch, so a long count is cached."""

        def count() -> int:
            return sum(1 for _ in plan.rows(Cursor()))

        if len(self.lengths) <= WINDOW:
            return count()
        identity = json.dumps([self.digest, WINDOW, plan.capacity, plan.seed, plan.epochs, plan.draws])
        name = f"rows-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
        folder = cached_folder(name, lambda new: (new / "count").write_text(str(count())), "a count of rows")
        return int((folder / "count").read_text())

    def check(self, data: DataConfig) -> None:
        """Raise unless `data.on_error` lets the run go on without the bad samples."""
        if broken := next((member.index.broken for member in self.members if member.index.broken), None):
            raise InputError(broken)
        empty = [member.index for member in self.members if not member.index.usable_samples]
        if empty and not empty[0].bad_samples:
            raise InputError(f"{empty[0].source} holds no samples; write one on each line")
        too_many = self.bad_share > data.max_skipped
        if not (empty or too_many or (self.bad_samples and data.on_error == "fail")):
            return
        lines = [str(problem) for problem in itertools.islice(self.problems(), _PROBLEMS_SHOWN)]
        if self.bad_samples > _PROBLEMS_SHOWN:
            lists = ", ".join(str(member.index.problem_list) for member in self.members if member.index.bad_samples)
            lines.append(f"... {self.bad_samples:,} bad samples in all, listed in {lists}")
        if empty:
            lines.append(f"No sample of {empty[0].source} can be used.")
        elif data.on_error == "fail":
            more = f" data.max_skipped={min(1, self.bad_share + 0.01):.2f}" if too_many else ""
            lines.append(f"Mend the file, or go on without such samples with data.on_error=skip{more}")
        else:
            lines.append(too_many_skipped(self.bad_share, data))
        raise InputError("\n".join(lines))


def too_many_skipped(share: float, data: DataConfig) -> str:
    return (
        f"{share:.1%} of the samples are bad, more than data.max_skipped={data.max_skipped}; mend them, or raise that"
    )


class CorpusReader:
    """Energon's crude samples by number. It holds open files, so each process needs its own."""

    def __init__(self, corpus: Corpus, places: np.ndarray | None = None) -> None:
        self._places = places
        self._members, self._starts = corpus.members, [0, *itertools.accumulate(corpus.sizes)]
        self._reader = functools.lru_cache(64)(lambda place: corpus.members[place].index.reader())

    def __getitem__(self, number: int) -> Any:
        number = number if self._places is None else int(self._places[number])
        place = bisect.bisect_right(self._starts, number) - 1
        own, numbers = number - self._starts[place], self._members[place].numbers
        return self._reader(place)[int(own if numbers is None else numbers[own])]


def is_demo(data: DataConfig, split: str) -> bool:
    return not (data.train or data.blend or (split == "val" and data.val))


def given_splits(data: DataConfig) -> list[str]:
    """Those that the data commands read: the demo set does not stand in beside a user's own validation file."""
    return ["val"] if data.val and is_demo(data, "train") else ["train", "val"]


def split_sources(data: DataConfig, split: str, wanted: Wanted = CHATS) -> list[DataSource]:
    """`split` is "train" or "val". With `data.val_fraction`, both have the same sources."""
    if data.val_fraction:
        split = "train"
    if is_demo(data, split):
        return [DataSource(demo_file(split, wanted.kind == "pairs"))]
    paths = {data.train: 1} if data.train else data.blend or {}
    val = functools.partial(
        find_sources, split=data.val_split or "val", subset=data.subset, required=bool(data.val_split)
    )
    train = functools.partial(find_sources, split=data.split or "train", subset=data.subset, required=True)
    if split == "val" and data.val:
        if not (sources := val(Path(data.val))) and data.val in paths:
            raise InputError(f"data.val={data.val} has no val split, and is trained on; use data.val_fraction=0.05")
        sources = sources or find_sources(Path(data.val), None, data.subset, required=True)
    elif split == "val":
        sources = [each for path in map(Path, paths) if may_have_splits(path) for each in val(path)]
    elif data.train:
        sources = train(Path(data.train))
    else:
        sources = blended([(train(Path(path)), weight) for path, weight in paths.items()], "data.blend")
    return [source.under(data) for source in sources]


def open_corpus(split: str, encoder: ChatTaskEncoder, say: Callable[[str], None]) -> Corpus | None:
    """Index a split's sources, without yet judging their problems."""
    data = encoder.data
    indexes = [load_index(source, encoder, say) for source in split_sources(data, split, encoder.wanted)]
    if data.val_fraction:
        return Corpus.part_of(indexes, data, held_out=split == "val")
    return Corpus([Member(index) for index in indexes]) if indexes else None


def demo_file(split: str, in_pairs: bool = False) -> Path:
    """Return the JSONL of the "train" or "val" split of the 1,797 handwritten digits that scikit-learn ships.

    They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the
    UCI Machine Learning Repository, under CC BY 4.0. We enlarge them from 8 x 8 pixels and hold out every fifth.
    """
    name = "demo-digit-pairs-1" if in_pairs else "demo-digits-1"
    return cached_folder(name, functools.partial(_write_demo, in_pairs=in_pairs), "the demo set") / f"{split}.jsonl"


def _write_demo(folder: Path, in_pairs: bool) -> None:
    from sklearn.datasets import load_digits  # Takes a second to import, and is needed once.

    digits = load_digits()
    lines: dict[str, list[str]] = {"train": [], "val": []}
    (folder / "images").mkdir()
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = f"images/{index:04}.png"
        image = Image.fromarray(np.rint(255 - ink * (255 / 16)).astype(np.uint8))
        image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(folder / name)
        messages = [{"role": "user", "content": "<image>Which digit?"}, {"role": "assistant", "content": str(digit)}]
        rival = {"rejected": str((digit + 1 + index % 9) % 10)} if in_pairs else {}
        lines["train" if index % 5 else "val"].append(
            json.dumps({"messages": messages, "images": [name]} | rival) + "\n"
        )
    for split, content in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(content))
