"""Tokens loaded for each CPU second, by this checkout and by an earlier commit in turn.

python -m benchmarks.image_loading [COMMIT]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

ROOT = Path(__file__).parents[1]
_ROUNDS = 3
# A name, the images' sizes and count, their JPEG quality, and the keys of this checkout.
_CASES = (
    ("Ordinary JPEGs", [(640, 480), (640, 427), (500, 375), (480, 640), (800, 600), (1024, 768)], 600, 90, []),
    ("12-megapixel photos", [(4032, 3024), (3024, 4032)], 48, 90, []),
    ("The same, `data.fast_decode=true`", [(4032, 3024), (3024, 4032)], 48, 90, ["data.fast_decode=true"]),
)
# It runs in both trees. The clock covers the rank's process and its worker, up to the copy to the device.
_TRIAL = """
import contextlib, gc, multiprocessing, os, sys
import vlmkit.data.loader as loader
if hasattr(loader, "with_pixels"):
    from vlmkit.data.corpus import open_corpus
    from vlmkit.engine.inputs import task_encoder, training_plan
    from vlmkit.resolve.settle import settle
    loader.with_pixels = lambda patches, *_: patches
    load = lambda step: [batch.with_images(None).token_count for batch in step.outlines]
else:
    from vlmkit.planning.resolve import settle
    from vlmkit.training.inputs import open_split as open_corpus, task_encoder, training_plan
    load = lambda step: [batch.token_count for batch in step.micro_batches]
job = settle(sys.argv[1:])
encoder = task_encoder(job)
corpus = open_corpus("train", encoder, print)
plan = training_plan(job.config, corpus, epochs=1)
gc.freeze()
began = sum(os.times()[:4])
steps = loader.StepLoader(corpus, encoder, plan, loader.Share(2, 1), workers=1)
tokens = sum(sum(load(step)) for step in steps)
getattr(steps, "stops", contextlib.ExitStack()).close()  # A worker's time counts once it has ended.
assert tokens == corpus.lengths.sum() and not multiprocessing.active_children()
print(tokens / (sum(os.times()[:4]) - began))
"""


def write_data(folder: Path, sizes: list[tuple[int, int]], count: int, quality: int) -> Path:
    """scikit-learn's two photographs, with grain so that an enlarged one has a camera's file size."""
    folder.mkdir()
    rng, names = np.random.default_rng(0), []
    for photo in load_sample_images().images:
        for size in sizes:
            pixels = np.asarray(Image.fromarray(photo).resize(size), np.int16)
            pixels = pixels + rng.integers(-8, 9, (*pixels.shape[:2], 1), dtype=np.int16)
            names.append(f"{len(names)}.jpg")
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / names[-1], quality=quality)
    rows = [{"image": names[n % len(names)], "question": "What is it?", "answer": "A view. " * 8} for n in range(count)]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "chats.jsonl"


def trial(tree: Path, data: Path, keys: list[str]) -> float:
    words = ["recipe=qwen3_vl_2b", "model.pretrained=null", "train.precision=bf16", f"data.train={data}", *keys]
    env = os.environ | {"PYTHONPATH": str(tree / "src"), "OMP_NUM_THREADS": "1", "VLMKIT_CACHE": f"{data}.cache"}
    done = subprocess.run([sys.executable, "-c", _TRIAL, *words], env=env, cwd=tree, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def main(commit: str = "6eb4e12") -> None:
    print(f"| Images | Mean file | At {commit} | Now | Ratio (range) |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        (earlier := Path(name, "earlier")).mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "x"], input=archive, cwd=earlier, check=True)
        for number, (title, sizes, count, quality, keys) in enumerate(_CASES):
            data = write_data(Path(name, str(number)), sizes, count, quality)
            kilobytes = statistics.mean(file.stat().st_size for file in data.parent.glob("*.jpg")) / 1e3
            pairs = [(trial(earlier, data, []), trial(ROOT, data, keys)) for _ in range(_ROUNDS)]
            (then, now), ratios = np.median(pairs, axis=0), sorted(now / then for then, now in pairs)
            ratio = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f}-{ratios[-1]:.1f})"
            print(f"| {title} | {kilobytes:,.0f} kB | {then:,.0f} | {now:,.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
