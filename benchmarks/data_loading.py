"""Time to the first batch, the loader's memory, and how full packs are, as a JSONL file grows.

python benchmarks/data_loading.py [LINES ...]
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from vlmkit.data.corpus import open_corpus
from vlmkit.data.loader import Share, StepLoader
from vlmkit.engine.inputs import task_encoder, training_plan
from vlmkit.resolve.settle import settle

_IMAGES = 200
_WORDS = ["the", "a", "red", "sign", "shows", "two", "people", "near", "an", "old", "bridge", "with", "words"]


def write_data(folder: Path, lines: int) -> Path:
    """Chats of log-normal length. Half have one or two images, of 64 to 1,024 pixels a side."""
    rng = random.Random(0)
    for number in range(_IMAGES):
        Image.new("RGB", (rng.randint(64, 1024), rng.randint(64, 1024)), "teal").save(folder / f"{number}.jpg")
    texts = [" ".join(rng.choices(_WORDS, k=1 + int(rng.lognormvariate(1.5, 1)))) for _ in range(5000)]
    with (path := folder / f"{lines}.jsonl").open("w") as out:
        for _ in range(lines):
            images = [f"{rng.randrange(_IMAGES)}.jpg" for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
            messages = [{"role": role, "content": rng.choice(texts)} for role in ("user", "assistant")]
            out.write(json.dumps({"messages": messages, "images": images}) + "\n")
    return path


def first_batch(path: Path) -> str:
    """Do what a run does before its first step, less imports and the model."""
    began = time.perf_counter()
    job = settle(["recipe=qwen3_vl_2b", "model.pretrained=null", "train.global_batch=1", f"data.train={path}"])
    encoder = task_encoder(job)
    corpus = open_corpus("train", encoder, lambda line: print(line, file=sys.stderr))
    plan = training_plan(job.config, corpus, epochs=1)
    rows = corpus.count_rows(plan)
    next(iter(StepLoader(corpus, encoder, plan, Share(global_batch=1, micro_batch=1)))).micro_batches  # noqa: B018
    wall, cpu = time.perf_counter() - began, sum(os.times()[:4])
    peak, worker = (
        resource.getrusage(who).ru_maxrss / 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    fill = corpus.lengths.sum() / (rows * job.config.data.seq_length)
    return f"{wall:.1f} | {cpu:.1f} | {peak:.0f} | {worker:.0f} | {fill:.2%} |"


def main(sizes: list[int]) -> None:
    print("| Lines | Start | Wall s | CPU s | Peak MiB | Largest child process, MiB | Packs full |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLMKIT_CACHE"] = f"{folder}/cache"
        for lines in sizes:
            path = write_data(Path(folder), lines)
            for start in ("first", "later"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                    print(f"| {lines:,} | {start} | {fresh.submit(first_batch, path).result()}", flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [100_000, 1_000_000])
