"""The FLOPs of matrix products, attention's among them, that a step cannot do without.

Padding, the masked half of causal attention, gradients that nothing needs and recompute do not count.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from vlmkit.job.job import Job
from vlmkit.planning.blocks import Block, blocks_of, skips_unread_rows
from vlmkit.planning.work import Work, batch_work


class Term(NamedTuple):
    """The FLOPs for each of one count of `Work`."""

    per: str
    forward: int
    backward: int
    in_mlp: bool = False


def terms(block: Block) -> Iterable[Term]:
    for linear in block.linears:
        times = 2 * max(1, linear.routes)
        base, down, up = linear.inputs * linear.outputs, linear.inputs * linear.ranks, linear.outputs * linear.ranks
        backward = base * (linear.trains + linear.passes) + down * (1 + linear.passes) + 2 * up
        yield Term(linear.rows, times * (base + down + up), times * backward, linear.in_mlp)
    if attention := block.attention:
        yield Term(attention.pairs, 4 * attention.width, 8 * attention.width * attention.backward)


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
    for block in blocks_of(job, images):
        for term in terms(block):
            rates[term.per] += term.forward + term.backward
    return rates
