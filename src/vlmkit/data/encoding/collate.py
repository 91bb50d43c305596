"""Join encoded samples into a packed batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vlmkit.data.batch import UNSUPERVISED, EncodedSample, PackedBatch, Patches, Picks, Segments


@dataclass(frozen=True)
class BatchForm:
    """What the model and its layout need of a batch."""

    shards: int = 1
    shard_multiple: int = 1  # Of tokens.
    chunk: int | None = None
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

    def joined(field: str, fill: int) -> np.ndarray:
        tail = np.full((padding, *getattr(blank, field).shape[1:]), fill)
        return np.concatenate([*(getattr(sample, field) for sample in samples), tail], dtype=np.int64)

    tokens, labels = joined("tokens", 0), joined("labels", UNSUPERVISED)
    supervised = labels != UNSUPERVISED
    return PackedBatch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(joined("positions", 0)),
        row_ids=torch.from_numpy(np.repeat(np.arange(len(rows) + 1), [*row_tokens, padding])),
        row_tokens=torch.tensor(row_tokens, dtype=torch.float32),
        samples=Segments.of([*lengths, padding]),
        chunks=Segments.of(_chunked([*lengths, padding], form.chunk)) if form.chunk else None,
        image_slots=Picks.where(np.isin(tokens, image_token), form.shards),
        supervised=Picks.where(supervised, form.shards),
        labels=torch.from_numpy(labels[supervised]),
        images=_joined_images([image for sample in samples for image in sample.images], blank.images[0], form),
        sample_count=len(samples),
        token_count=sum(lengths),
    )


def _chunked(lengths: Sequence[int], chunk: int) -> list[int]:
    return [min(chunk, length - start) for length in lengths for start in range(0, length, chunk)]


def _joined_images(images: Sequence[Patches], blank: Patches, form: BatchForm) -> Patches:
    """Never empty, so that a rank with only text can keep step with those that have images."""
    patches = sum(len(image.pixels) for image in images)
    padding = _rounded_up(max(patches, 1), len(blank.pixels) * form.shards) - patches

    def joined(field: str, dtype: torch.dtype) -> torch.Tensor:
        tail = torch.zeros(padding, getattr(blank, field).shape[1], dtype=dtype)
        return torch.cat([*(getattr(image, field).to(dtype) for image in images), tail])

    return Patches(
        pixels=joined("pixels", form.pixel_dtype),
        coordinates=joined("coordinates", torch.int64),
        table_rows=joined("table_rows", torch.int64),
        table_weights=joined("table_weights", torch.float32),
        segments=Segments.of([*(length for image in images for length in image.segments.lengths), padding]),
        features=sum(image.features for image in images),
    )
