"""How much longer the slowest data-parallel rank works than the mean, by simulation.

python -m benchmarks.balance

Rows are packed, dealt and pooled by the loader's own code, from what the index knows of each sample. They are then
judged by their true FLOPs. Communication is not counted.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlmkit.config.keys import with_keys
from vlmkit.data.loader import Share
from vlmkit.data.order import Cursor, RowPlan
from vlmkit.data.pools import Costs, has_room, pool_time
from vlmkit.engine.chat_data import balanced
from vlmkit.job.job import Job
from vlmkit.planning.work import FlopCount, assumed_work, sample_costs
from vlmkit.resolve.settle import settle
from vlmkit.specs.costs import ImageWork, ScanWork, Work

_ROW, _GPUS_IN_A_NODE = 8192, 8


class Mix(NamedTuple):
    """Of each sample."""

    lengths: np.ndarray
    patches: np.ndarray
    guessed: Costs
    flops: Costs


def heavy_tailed_mix(job: Job, samples: int, seed: int = 0) -> Mix:
    """Text, images and video, in a Qwen3-VL job."""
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
            supervised = text * rng.uniform(0.2, 0.9)
            read = supervised * (length - supervised / 2)  # The answer comes last.
            whole = count.of_work(
                Work(length, supervised, pairs, pairs, read, read, sizes.sum(), tower, ScanWork.of([]))
            )
            lengths.append(int(length))
            images.append((sizes.sum(), (sizes**2).sum()))
            flops.append((count.of_images(tower), whole - count.of_images(tower)))
    guessed = Costs(*sample_costs(job, np.array(lengths), np.array(images)))
    return Mix(np.array(lengths), 4 * np.array(images)[:, 0], guessed, Costs(*np.array(flops).T))


def slowest_over_mean(job: Job, mix: Mix, ranks: int, rows_each: int, pool_towers: str | bool = "auto") -> float:
    """The mean over ten steps."""
    config = with_keys(job.config, {"train.pool_towers": pool_towers, "launcher.devices": _GPUS_IN_A_NODE})
    job, plan = replace(job, config=config, layout=replace(job.layout, dp=ranks)), RowPlan(mix.lengths, _ROW, 0, None)
    share = balanced(Share(ranks * rows_each, 1, 0, ranks), job, mix.guessed, plan, may_pool=True)
    counted, ratios = assumed_work(config, job.architecture).images.patches, []
    for rows, _ in itertools.islice(plan.steps(Cursor(), share.global_batch), 10):
        times = []
        for hands in itertools.batched(share.hands(rows), share.pool):
            patches = [[mix.patches[row].sum() for row in round_] for round_ in zip(*hands, strict=True)]
            pools = [hands] if has_room(patches, counted) else [[hand] for hand in hands]
            times += [pool_time(pool, mix.flops) for pool in pools]
        ratios.append(max(times) * ranks / sum(each[row].sum() for each in mix.flops for row in rows))
    return float(np.mean(ratios))


def main() -> None:
    each = (1, 2, 4, 8)
    heads = ["Model", "Ranks", "1 row each, towers not pooled", *(f"{rows} each" for rows in each)]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for recipe in ("qwen3_vl_2b", "qwen3_vl_8b"):
        job = settle([f"recipe={recipe}", "data.max_pixels=null"])
        mix = heavy_tailed_mix(job, 50_000)
        for ranks in (8, 64, 512):
            ratios = [slowest_over_mean(job, mix, ranks, 1, False)]
            ratios += [slowest_over_mean(job, mix, ranks, rows) for rows in each]
            print(f"| {recipe} | {ranks} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
