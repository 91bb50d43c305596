"""The FLOPs of matrix products, attention's among them, that a step cannot do without.

Padding, the masked half of causal attention, gradients that nothing needs and recompute do not count.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from vlmkit.job.job import Job
from vlmkit.planning.blocks import block_uses, skips_unread_rows
from vlmkit.planning.work import batch_work
from vlmkit.specs.costs import Work

if TYPE_CHECKING:
    import numpy as np


class FlopCount:
    """Build it once for a job. Counting then takes microseconds, and reads no tensor."""

    def __init__(self, job: Job) -> None:
        self._architecture, self._skips = job.architecture, skips_unread_rows(job, job.layout)
        self._rates = functools.cache(functools.partial(_rates, job))

    def of_batches(self, batches: Iterable[Any]) -> float:
        """Takes PackedBatches, and counts their forward and backward passes through the whole model."""
        return sum(self.of_work(batch_work(batch, self._architecture)) for batch in batches)

    def of_work(self, work: Work) -> float:
        return sum(rate * work.count(name, self._skips) for name, rate in self._rates(work.image_tokens > 0).items())

    def of_sample(self, tokens: Any, patches: Any, tower_pairs: Any) -> Any:
        """A sample's rough cost, to share out rows by. It takes numbers, or arrays of them."""
        rates, tower = self._rates(True), self._architecture.tower
        pairs = (rates["causal_pairs"] + rates["chunked_pairs"]) / 2 * tokens * tokens
        per_patch = rates["patches"] + rates["features"] / tower.merge**2
        return 1.0 * rates["tokens"] * tokens + pairs + per_patch * patches + 1.0 * rates["tower_pairs"] * tower_pairs


def _rates(job: Job, images: bool) -> Counter[str]:
    rates: Counter[str] = Counter()
    for use in block_uses(job, images):
        for flops in use.flops():
            rates[flops.per] += flops.forward + flops.backward
    return rates


def sample_costs(job: Job, lengths: "np.ndarray", images: "np.ndarray") -> "np.ndarray":
    """`images` is [samples, 2]: the sum of its images' tokens, and of their squares. Returns FLOPs."""
    import numpy as np  # `vlmkit plan` does without it.

    tower, (tokens, squares) = job.architecture.tower, images.astype(np.float64).T
    typical, places = np.unique(np.rint(squares / np.maximum(tokens, 1)), return_inverse=True)
    spans = np.array([tower.span(size, job.config.data) for size in typical.tolist()])[places]
    patches = tokens * tower.patches_per_token
    return FlopCount(job).of_sample(lengths.astype(np.float64), patches, patches * spans)
