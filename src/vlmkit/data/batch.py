"""The values that the data workers hand to the model, and how encoded samples are joined into one."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
import torch

UNSUPERVISED = -100


class _Tensors:
    """Moves all the tensors in a dataclass together."""

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor | _Tensors):
                changed[name] = change(value) if isinstance(value, torch.Tensor) else value.map(change)
        return dataclasses.replace(self, **changed)  # type: ignore[type-var]

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


@dataclass(frozen=True)
class Segments(_Tensors):
    """Consecutive stretches of a sequence. Attention stays within each."""

    lengths: tuple[int, ...]
    boundaries: torch.Tensor  # [segments + 1], int32

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        kept = tuple(length for length in lengths if length)
        return cls(kept, torch.tensor([0, *itertools.accumulate(kept)], dtype=torch.int32))


@dataclass(frozen=True)
class Picks(_Tensors):
    """Some places in a sequence, counted per shard on the host so that a rank finds its own without a device sync."""

    index: torch.Tensor  # [picks], rising
    before_shard: tuple[int, ...]  # [shards + 1]
    shard_length: int
    runs: tuple[range, ...]  # Of neighbouring places.

    @classmethod
    def where(cls, mask: np.ndarray, shards: int) -> Self:
        counts = mask.reshape(shards, -1).sum(axis=1).tolist()
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
        index, runs = torch.from_numpy(np.flatnonzero(mask)), tuple(map(range, edges[::2], edges[1::2]))
        return cls(index, (0, *itertools.accumulate(counts)), len(mask) // shards, runs)

    def __len__(self) -> int:
        return self.before_shard[-1]

    def span(self, shards: range) -> slice:
        """Which picks fall in these shards."""
        return slice(self.before_shard[shards.start], self.before_shard[shards.stop])

    def rows(self, shards: range) -> torch.Tensor:
        """Where they fall, from the start of the first shard."""
        return self.index[self.span(shards)] - shards.start * self.shard_length


@dataclass(frozen=True)
class Patches(_Tensors):
    """One or more images as one packed sequence for the tower."""

    pixels: torch.Tensor  # [patches, values per patch]
    coordinates: torch.Tensor  # [patches, 2], for the rotary embedding
    table_rows: torch.Tensor  # [patches, taps], into the learned position table
    table_weights: torch.Tensor  # [patches, taps]
    segments: Segments  # One per image or tile, then any padding.
    features: int  # The image tokens that the tower makes of them.
    load: "Callable[[torch.device], Patches] | None" = None  # Of an outline: it gives the patches themselves.
    encoded: torch.Tensor | None = None  # What the model's `image_features` would give, which then spares the tower.

    @classmethod
    def blank(cls, patches: int, values: int, taps: int) -> Self:
        pixels, coordinates, table = (torch.zeros(patches, width) for width in (values, 2, taps))
        return cls(pixels, coordinates.long(), table.long(), table, Segments.of([patches]), features=0)

    def outline(self) -> Self:
        """Return the counts alone: each tensor keeps its rows, and has no columns."""
        nothing = torch.empty(len(self.pixels), 0)
        return type(self)(nothing, nothing, nothing, nothing, self.segments, self.features)


@dataclass(frozen=True)
class EncodedSample:
    tokens: np.ndarray  # [length]
    labels: np.ndarray  # [length]: the next token where that is supervised, else UNSUPERVISED
    positions: np.ndarray  # [length, axes]
    images: tuple[Patches, ...]
    # The lengths of the answers that it ends with, if each goes on from what is before the first and sees no other.
    answers: tuple[int, ...] = field(default=(), kw_only=True)


def with_answers(prompt: EncodedSample, answers: Sequence[tuple[np.ndarray, np.ndarray]]) -> EncodedSample:
    """Each answer is its tokens and their labels. It begins with the prompt's last token, which predicts its first."""
    start = prompt.positions[-1]  # A prompt ends in text.
    return EncodedSample(
        tokens=np.concatenate([prompt.tokens[:-1], *(tokens for tokens, _ in answers)]),
        labels=np.concatenate([prompt.labels[:-1], *(labels for _, labels in answers)]),
        positions=np.concatenate(
            [prompt.positions[:-1], *(start + np.arange(len(each))[:, None] for each, _ in answers)]
        ),
        images=prompt.images,
        answers=tuple(len(tokens) for tokens, _ in answers),
    )


@dataclass(frozen=True)
class Forks(_Tensors):
    """How a batch whose answers share prompts maps to separate rows, in which each has its own copy of its prompt."""

    apart: Segments  # Those rows.
    source: torch.Tensor  # [their tokens]: where each lies in the batch.
    runs: tuple[range, ...]  # The batch's tokens, in order, as places among theirs. A prompt goes to its first copy.
    places: torch.Tensor  # [length]: the same, one by one.

    @classmethod
    def of(cls, samples: Sequence[EncodedSample], padding: int) -> Self:
        lengths, source, runs, start, end = [], [], [], 0, 0
        for length, answers in [*((len(each.tokens), each.answers) for each in samples), (padding, ())]:
            prompt = np.arange(start, start := start + length - sum(answers))
            for number, answer in enumerate(answers or [0]):
                lengths.append(len(prompt) + answer)
                source += [prompt, np.arange(start, start := start + answer)]
                end += lengths[-1]
                runs.append(range(end - (answer if number else lengths[-1]), end))
        places = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        return cls(
            Segments.of(lengths),
            torch.from_numpy(np.concatenate(source)),
            tuple(filter(None, runs)),
            torch.from_numpy(places),
        )

    def moved(self, runs: Iterable[range]) -> Iterator[range]:
        """Yield where runs of the batch's tokens lie among the separate rows'."""
        starts = [0, *itertools.accumulate(map(len, self.runs))]
        for run in runs:
            for place in range(bisect.bisect(starts, run.start) - 1, bisect.bisect_left(starts, run.stop)):
                yield self.runs[place][max(0, run.start - starts[place]) : run.stop - starts[place]]


@dataclass(frozen=True)
class PackedBatch(_Tensors):
    """A micro-batch: its rows end to end, padded only to a length that the ranks can share."""

    tokens: torch.Tensor  # [length]
    positions: torch.Tensor  # [length, axes], from each sample's own start
    row_ids: torch.Tensor  # [length]; padding has the id after the last row's
    row_tokens: torch.Tensor  # [rows]
    samples: Segments  # One per sample, then any padding.
    chunks: Segments | None  # The samples, or the separate rows of `forks`, cut at the decoder's attention chunk.
    image_slots: Picks
    supervised: Picks
    labels: torch.Tensor | None  # [supervised]
    images: Patches
    sample_count: int
    token_count: int  # Not padding.
    _: KW_ONLY
    forks: Forks | None = None  # Where answers share a prompt.
    answers: tuple[int, ...] = ()  # The supervised tokens of each answer, or of each sample that lists none.
    targets: torch.Tensor | None = None  # What a built-in objective has worked out for its `score`.

    def with_images(self, device: torch.device) -> Self:
        """Load the images of an outline onto the device. The rest stays where it is."""
        return dataclasses.replace(self, images=self.images.load(device)) if self.images.load else self


@dataclass(frozen=True)
class TileBatch(PackedBatch):
    """Each image has two segments in `images`: its real tiles, then its padding tiles and the empty tokens."""

    tower_keys: Segments  # What each of those segments attends to, as stretches of `tower_key_index`.
    tower_key_index: torch.Tensor


@dataclass(frozen=True)
class InlineTileBatch(TileBatch):
    real_tokens: torch.Tensor  # [features]: the tower's tokens that take the text's image slots.


@dataclass(frozen=True)
class CrossBatch(TileBatch):
    cross_queries: Segments  # Spans of text that see the same tiles.
    cross_keys: Segments
    cross_key_index: torch.Tensor  # Into the tower's tokens.
    cross_gates: torch.Tensor  # [length, 2]: whether a token takes the cross-attention's output, and the MLP's.


@dataclass(frozen=True)
class BatchForm:
    """What the model and its layout need of a batch."""

    shards: int = 1
    shard_multiple: int = 1  # Of tokens.
    chunk: int | None = None
    position_axes: int = 1
    min_length: int = 1
    pixel_dtype: torch.dtype = torch.float32


def _rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def collate(
    rows: Sequence[Sequence[EncodedSample]], blank: EncodedSample, image_token: int | Sequence[int], form: BatchForm
) -> PackedBatch:
    """`blank` gives the shapes for padding: no tokens, and one image of the fewest patches that a rank can take."""
    samples = [sample for row in rows for sample in row]
    lengths = [len(sample.tokens) for sample in samples]
    row_tokens = [sum(len(sample.tokens) for sample in row) for row in rows]
    padding = _rounded_up(max(sum(lengths), form.min_length), form.shards * form.shard_multiple) - sum(lengths)

    def joined(name: str, fill: int) -> np.ndarray:
        tail = np.full((padding, *getattr(blank, name).shape[1:]), fill)
        return np.concatenate([*(getattr(sample, name) for sample in samples), tail], dtype=np.int64)

    tokens, labels = joined("tokens", 0), joined("labels", UNSUPERVISED)
    supervised, cut = labels != UNSUPERVISED, form.chunk
    forks = Forks.of(samples, padding) if any(sample.answers[1:] for sample in samples) else None
    whole = forks.apart.lengths if forks else [*lengths, padding]
    chunks = cut and [min(cut, length - start) for length in whole for start in range(0, length, cut)]
    return PackedBatch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(joined("positions", 0)),
        row_ids=torch.from_numpy(np.repeat(np.arange(len(rows) + 1), [*row_tokens, padding])),
        row_tokens=torch.tensor(row_tokens, dtype=torch.float32),
        samples=Segments.of([*lengths, padding]),
        chunks=Segments.of(chunks) if chunks else None,
        image_slots=Picks.where(np.isin(tokens, image_token), form.shards),
        supervised=Picks.where(supervised, form.shards),
        labels=torch.from_numpy(labels[supervised]),
        images=joined_images([image for sample in samples for image in sample.images], blank.images[0], form),
        sample_count=len(samples),
        token_count=sum(lengths),
        forks=forks,
        answers=tuple(count for sample in samples for count in _supervised_by_answer(sample)),
    )


def _supervised_by_answer(sample: EncodedSample) -> list[int]:
    starts = len(sample.labels) - np.cumsum(sample.answers[:0:-1], dtype=np.int64)[::-1]
    return [int((labels != UNSUPERVISED).sum()) for labels in np.split(sample.labels, starts)]


def joined_images(images: Sequence[Patches], blank: Patches, form: BatchForm) -> Patches:
    """Never empty, so that a rank with only text can keep step with those that have images."""
    patches = sum(len(image.pixels) for image in images)
    padding = _rounded_up(max(patches, 1), len(blank.pixels) * form.shards) - patches

    def joined(name: str, dtype: torch.dtype) -> torch.Tensor:
        width = getattr(images[0] if images else blank, name).shape[1]
        if not width:
            return torch.empty(patches + padding, 0, dtype=dtype)
        tail = torch.zeros(padding, width, dtype=dtype)
        return torch.cat([*(getattr(image, name).to(dtype) for image in images), tail])

    return Patches(
        pixels=joined("pixels", form.pixel_dtype),
        coordinates=joined("coordinates", torch.int64),
        table_rows=joined("table_rows", torch.int64),
        table_weights=joined("table_weights", torch.float32),
        segments=Segments.of([*(length for image in images for length in image.segments.lengths), padding]),
        features=sum(image.features for image in images),
    )
