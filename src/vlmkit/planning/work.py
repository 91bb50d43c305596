"""How much there is to do in a micro-batch, a real one or that of the `plan` keys, and its FLOPs.

Those are of the matrix products, attention's among them, that a step cannot do without. Padding, the masked half of
causal attention, gradients that nothing needs and recompute do not count.
"""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import wanted_by
from vlmkit.config.schema import Config
from vlmkit.job.job import Job
from vlmkit.models.architecture import Architecture
from vlmkit.planning.blocks import block_uses, skips_unread_rows
from vlmkit.specs.costs import ImageWork, ScanWork, Work
from vlmkit.specs.stack import Decoder

if TYPE_CHECKING:
    import numpy as np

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
    room = wanted_by(config).room
    row = plan.row_tokens or (not data.pack and plan.sample_tokens) or data.seq_length + room
    sample = min(row, plan.sample_tokens or (_PACKED_SAMPLE_TOKENS + room if data.pack else row))
    share = architecture.tower.usual_share(sample) if plan.image_share is None else plan.image_share
    return Rows(row, sample, share, plan.supervised_share)


def assumed_work(config: Config, architecture: Architecture) -> Work:
    rows = assumed_rows(config, architecture)
    tokens, length = rows.row_tokens * config.train.micro_batch, rows.sample_tokens
    samples, decoder, tower = tokens / length, architecture.decoder, architecture.tower
    images = tower.sample_work(length, length * rows.image_share, config.data)
    answer = length * (1 - rows.supervised_share)  # Where it starts.
    ahead = max(0, images.tower_pairs / tower.patches_per_token**2 - images.features) / 2 * _sees_ahead(decoder)
    return Work(
        tokens=tokens,
        supervised=tokens * rows.supervised_share,
        causal_pairs=samples * decoder.pairs(0, length, local=False),
        local_pairs=samples * (decoder.pairs(0, length, local=True) + ahead),
        read_causal_pairs=samples * decoder.pairs(answer, length, local=False),
        read_local_pairs=samples * decoder.pairs(answer, length, local=True),
        image_tokens=tokens * rows.image_share,
        images=ImageWork(*(samples * each for each in images)),
        scan=ScanWork.of([length], samples),
    )


def heaviest_work(config: Config, architecture: Architecture) -> Work | None:
    """A row of nothing but images, unless the user has stated their share, or images take no room in a row."""
    if config.plan.image_share is not None or architecture.decoder.cross_layers:
        return None
    return assumed_work(replace(config, plan=replace(config.plan, image_share=1.0)), architecture)


def batch_work(batch: Any, architecture: Architecture) -> Work:
    """Takes a PackedBatch, and reads none of its tensors."""
    tokens, decoder, forks = batch.token_count, architecture.decoder, batch.forks
    starts = [0, *itertools.accumulate((forks.apart if forks else batch.samples).lengths)]
    samples = [range(start, stop) for start, stop in itertools.pairwise(starts) if stop <= tokens]
    read = batch.supervised.runs
    if forks:
        samples, read = list(forks.moved([range(tokens)])), list(forks.moved(read))
    ahead = sum(math.comb(len(image), 2) for image in batch.image_slots.runs) * _sees_ahead(decoder)

    def pairs(runs: Iterable[range], local: bool) -> float:
        places = ((run, starts[bisect.bisect(starts, run.start) - 1]) for run in runs)
        return sum(decoder.pairs(run.start - start, run.stop - start, local) for run, start in places)

    return Work(
        tokens=tokens,
        supervised=len(batch.supervised),
        causal_pairs=pairs(samples, local=False),
        local_pairs=pairs(samples, local=True) + ahead,
        read_causal_pairs=pairs(read, local=False),
        read_local_pairs=pairs(read, local=True),
        image_tokens=len(batch.image_slots),
        images=architecture.tower.batch_work(batch),
        scan=ScanWork.of(batch.samples.lengths[: batch.sample_count]),
    )


def _sees_ahead(decoder: Decoder) -> bool:
    return any(attention.two_way_images for attention in decoder.attentions)


class FlopCount:
    """Build it once for a job. Counting then takes microseconds, and reads no tensor."""

    def __init__(self, job: Job) -> None:
        self._architecture, self._skips = job.architecture, skips_unread_rows(job, job.layout)
        self._rates = functools.cache(functools.partial(_rates, job))

    def of_batches(self, batches: Iterable[Any]) -> float:
        """Takes PackedBatches, and counts their forward and backward passes through the whole model."""
        return sum(self.of_work(batch_work(batch, self._architecture)) for batch in batches)

    def of_work(self, work: Work) -> float:
        rates = self._rates(bool(work.image_tokens))  # With NumPy's, True + True would be 1.
        return sum(rate * work.count(name, self._skips) for name, rate in rates.items())

    def of_images(self, images: ImageWork) -> Any:
        """The tower's and the projector's. This and `of_text` take numbers, or arrays of them."""
        rates = self._rates(True)
        return sum(1.0 * rates[name] * getattr(images, name) for name in ("patches", "features", "tower_pairs"))

    def of_text(self, tokens: Any, supervised: Any) -> Any:
        """A sample's rough cost in the decoder, to share out rows by."""
        rates = self._rates(True)
        pairs = (rates["causal_pairs"] + rates["local_pairs"]) / 2 * tokens * tokens
        return 1.0 * rates["tokens"] * tokens + pairs + 1.0 * (rates["supervised"] + rates["read"]) * supervised


def _rates(job: Job, images: bool) -> Counter[str]:
    rates: Counter[str] = Counter()
    for use in block_uses(job, images):
        for flops in use.flops():
            rates[flops.per] += flops.forward + flops.backward
    return rates


def sample_costs(job: Job, lengths: "np.ndarray", images: "np.ndarray") -> tuple["np.ndarray", "np.ndarray"]:
    """`images` is [samples, 2]: the sum of its images' tokens, and of their squares.

    Returns each sample's FLOPs in the tower, and in the decoder, where half of the text is taken to be supervised.
    """
    import numpy as np  # `vlmkit plan` does without it.

    tower, (tokens, squares) = job.architecture.tower, images.astype(np.float64).T
    typical, places = np.unique(np.rint(squares / np.maximum(tokens, 1)), return_inverse=True)
    spans = np.array([tower.span(size, job.config.data) for size in typical.tolist()])[places]
    patches, count = tokens * tower.patches_per_token, FlopCount(job)
    work = ImageWork(patches, patches / tower.merge**2, patches * spans)
    return count.of_images(work), count.of_text(lengths.astype(np.float64), (lengths - tokens) / 2)
