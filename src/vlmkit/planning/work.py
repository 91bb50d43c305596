"""How much there is to do in a micro-batch: a real one, or the one that the `plan` keys describe."""

from dataclasses import dataclass, replace
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.schema import Config
from vlmkit.models.architecture import Architecture
from vlmkit.specs.costs import ImageWork, Work, pairs_within

_PACKED_SAMPLE_TOKENS = 2048


@dataclass(frozen=True)
class Rows:
    """What the planner takes each row to hold."""

    row_tokens: int
    sample_tokens: int
    image_share: float
    supervised_share: float


def assumed_rows(config: Config, architecture: Architecture) -> Rows:
    plan, data = config.plan, config.data
    for key, share in (("image_share", plan.image_share), ("supervised_share", plan.supervised_share)):
        if (share or 0) > 1:
            raise InputError(f"plan.{key}={share} must be a share of 1 or less, such as 0.5")
    row = plan.row_tokens or (not data.pack and plan.sample_tokens) or data.seq_length
    sample = min(row, plan.sample_tokens or (_PACKED_SAMPLE_TOKENS if data.pack else row))
    share = architecture.tower.usual_share(sample) if plan.image_share is None else plan.image_share
    return Rows(row, sample, share, plan.supervised_share)


def assumed_work(config: Config, architecture: Architecture) -> Work:
    rows = assumed_rows(config, architecture)
    tokens, length = rows.row_tokens * config.train.micro_batch, rows.sample_tokens
    samples, chunk = tokens / length, architecture.decoder.chunk or length
    images = architecture.tower.sample_work(length, length * rows.image_share, config.data)
    return Work(
        tokens=tokens,
        supervised=tokens * rows.supervised_share,
        causal_pairs=samples * _causal_pairs(length),
        chunked_pairs=samples * (length // chunk * _causal_pairs(chunk) + _causal_pairs(length % chunk)),
        image_tokens=tokens * rows.image_share,
        images=ImageWork(*(samples * each for each in images)),
    )


def heaviest_work(config: Config, architecture: Architecture) -> Work | None:
    """A row of nothing but images, unless the user has stated their share, or images take no room in a row."""
    if config.plan.image_share is not None or architecture.decoder.cross_layers:
        return None
    return assumed_work(replace(config, plan=replace(config.plan, image_share=1.0)), architecture)


def batch_work(batch: Any, architecture: Architecture) -> Work:
    """Takes a PackedBatch, and reads none of its tensors."""
    tokens = batch.token_count

    def causal_pairs(lengths: tuple[int, ...]) -> float:
        return (pairs_within(tokens, lengths, lengths) + tokens) / 2

    return Work(
        tokens=tokens,
        supervised=len(batch.supervised),
        causal_pairs=causal_pairs(batch.samples.lengths),
        chunked_pairs=causal_pairs((batch.chunks or batch.samples).lengths),
        image_tokens=len(batch.image_slots),
        images=architecture.tower.batch_work(batch),
    )


def _causal_pairs(length: int) -> float:
    return length * (length + 1) / 2
