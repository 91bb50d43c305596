"""How much longer the slowest data-parallel rank works than the mean, by simulation.

python -m benchmarks.balance
"""

import itertools

import numpy as np

from vlmkit.data.order import Cursor, RowPlan, deal
from vlmkit.job.job import Job
from vlmkit.planning.work import FlopCount, sample_costs
from vlmkit.resolve.settle import settle
from vlmkit.specs.costs import ImageWork, Work

_ROW = 8192


def heavy_tailed_mix(job: Job, samples: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the samples' lengths, the costs that dealing goes by, and their true FLOPs, in a Qwen3-VL job."""
    rng, count = np.random.RandomState(seed), FlopCount(job)
    lengths, images, flops = [], [], []
    while len(lengths) < samples:
        kind, text = rng.choice(["text", "images", "video"], p=[0.25, 0.6, 0.15]), int(rng.lognormal(5.5, 1.1)) + 8
        sizes = np.zeros(0)
        if kind == "images":
            sizes = rng.lognormal(6, 1, rng.geometric(0.6)).clip(4, 4096).round()
        elif kind == "video":
            sizes = np.full(int(rng.lognormal(2.5, 0.9)) + 1, rng.randint(64, 400))
        if (length := text + sizes.sum()) <= _ROW:
            pairs, tower = length * (length + 1) / 2, ImageWork(4 * sizes.sum(), sizes.sum(), ((4 * sizes) ** 2).sum())
            lengths.append(int(length))
            images.append((sizes.sum(), (sizes**2).sum()))
            flops.append(count.of_work(Work(length, text * rng.uniform(0.2, 0.9), pairs, pairs, sizes.sum(), tower)))
    return np.array(lengths), sample_costs(job, np.array(lengths), np.array(images)), np.array(flops)


def slowest_over_mean(lengths: np.ndarray, costs: np.ndarray, flops: np.ndarray, ranks: int, rows_each: int) -> float:
    """The mean over ten steps."""
    steps = RowPlan(lengths, _ROW, seed=0, epochs=None).steps(Cursor(), ranks * rows_each)
    ratios = []
    for rows, _ in itertools.islice(steps, 10):
        loads = [sum(flops[row].sum() for row in hand) for hand in deal(rows, costs, ranks)]
        ratios.append(max(loads) / np.mean(loads))
    return float(np.mean(ratios))


def main() -> None:
    each = (1, 2, 4, 8)
    print(f"| Model | Ranks | Dealt by | {' | '.join(f'{rows} each' for rows in each)} |\n{'|---' * (3 + len(each))}|")
    for recipe in ("qwen3_vl_2b", "qwen3_vl_8b"):
        job = settle([f"recipe={recipe}", "data.max_pixels=null"])
        lengths, costs, flops = heavy_tailed_mix(job, 50_000)
        for ranks, (name, guide) in itertools.product((8, 64, 512), (("tokens", lengths), ("cost", costs))):
            excess = (f"{slowest_over_mean(lengths, guide, flops, ranks, rows) - 1:.1%}" for rows in each)
            print(f"| {recipe} | {ranks} | {name} | {' | '.join(excess)} |", flush=True)


if __name__ == "__main__":
    main()
