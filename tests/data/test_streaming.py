"""A step's images come one micro-batch at a time, and only to the ranks that take them."""

import multiprocessing
import os
import resource
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.commands import step_metrics, train_on_ranks, vlmkit
from tests.support.data import encode_all, model_words
from tests.support.ranks import run_alone
from tests.support.runs import Started, assert_follows, lines_of, short_run, write_samples
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.base.errors import RunError
from vlmkit.cli.main import main
from vlmkit.data import loader
from vlmkit.data.encoding import task_encoder
from vlmkit.engine.steps import StepFunctions


def limit_files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def limit_shared_memory(size):
    """For this process and its children."""
    os.unshare(os.CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm"], check=True)


@pytest.fixture(scope="module")
def may_mount():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to make /dev/shm small: run as root")


def test_a_large_step_takes_few_files_and_no_more_memory_than_a_small_one(may_mount):
    """Each image is 25 MB as fp32 patches. They are large ones, which leaves the model little to do."""
    side = 1024
    data = write_jsonl(Path("chats.jsonl"), [chat("q", "a", images=[noise_image("a.jpg", side, side)])] * 130)
    keys = ("data.pack=false", "data.seq_length=2048", f"data.max_pixels={side**2}", "data.workers=2", "train.steps=1")

    def peak(batch):
        limit_files(256)
        limit_shared_memory("256m")
        words = short_run(
            data,
            f"run{batch}",
            *keys,
            "freeze=vision",
            "model.overrides.vision_config.patch_size=64",
            f"train.global_batch={batch}",
        )
        assert main(["train", *words]) == 0
        (step,) = step_metrics(f"run{batch}")
        assert step["samples"] == batch and step["tokens"] > batch * (side // 128) ** 2
        return [resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]

    small, large = (run_alone(lambda batch=batch: peak(batch)) for batch in (13, 130))
    print("peak KiB of the rank and of its largest worker:", small, large)
    assert large[0] <= 1.2 * small[0] and 0 < large[1] <= 1.2 * small[1]


@pytest.mark.parametrize("ending", ["finished", "failed"])
def test_no_worker_outlasts_a_run(ending):
    data = write_samples(Path("data"), 12)
    words = short_run(data, "run", f"data.val={data}", "data.workers=2", "train.val_every=1", "train.steps=3")
    words += ["optim.lr=1e30", "train.max_skipped_updates=0"] * (ending == "failed")

    def train():
        return main(["train", *words]), len(lines_of("run")) > 1, multiprocessing.active_children()

    assert run_alone(train) == (int(ending == "failed"), True, [])


def test_too_few_files_are_named():
    words = short_run(write_samples(Path("data"), 8), "run", "data.workers=64")
    vlmkit("train", *words, before=lambda: limit_files(256)).refused("the limit is 256", "ulimit -n", "data.workers")


def test_a_full_dev_shm_is_named(may_mount):
    def fill():
        limit_shared_memory("4k")
        Path("/dev/shm/other").write_bytes(bytes(4096))

    words = short_run(write_samples(Path("data"), 8), "run", "data.workers=1")
    vlmkit("train", *words, before=fill).refused("/dev/shm has none", "--shm-size")


def test_an_image_that_finds_no_file_to_open_is_not_skipped_as_bad():
    def decode():
        image, limits = noise_image("a.png", 8, 8), resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        with pytest.raises(RunError, match="ulimit -n"):
            task_encoder.load_image(str(image))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    run_alone(decode)


def test_a_loader_that_hangs_before_the_first_batch_ends_the_job(monkeypatch):
    monkeypatch.setattr(loader._Reader, "texts", lambda *_: time.sleep(600))
    words = short_run(write_samples(Path("data"), 8), "run", "train.stall_seconds=2", "data.workers=1")
    with Started("train", *words) as job:
        outcome = job.finish(seconds=200)
    assert outcome.status == 1 and "no progress for 2 seconds" in outcome.err


@pytest.fixture
def decoded(monkeypatch):
    """decoded() counts each image's decodings, by rank."""
    load, notes = task_encoder.load_image, Path("decoded.txt").absolute()

    def noting(image, *options):
        with notes.open("a") as stream:
            stream.write(f"{os.environ.get('RANK')} {Path(image).name}\n")
        return load(image, *options)

    monkeypatch.setattr(task_encoder, "load_image", noting)
    return lambda: Counter(tuple(line.split()) for line in notes.read_text().splitlines())


def test_each_image_is_decoded_only_where_its_patches_go(decoded):
    """Three images of one size lie in two shards, so only the middle one is needed twice."""
    rows = [[noise_image(f"{row}{n}.png", 64, 64, [ord(row), n]) for n in range(3)] for row in "abcd"]
    samples = [chat("q", "a", images=images) for images in rows]
    data, keys = write_jsonl(Path("chats.jsonl"), samples), ("data.pack=false", "train.steps=1", "data.workers=1")
    lines = train_on_ranks(*short_run(data, "split", *keys, "parallel.tp=2", "parallel.pp=2"))
    needed = [("0", "0"), ("0", "1"), ("1", "1"), ("1", "2")]
    assert decoded() == {(rank, f"{row}{n}.png"): 1 for row in "abcd" for rank, n in needed}
    assert_follows(lines, train_on_ranks(*short_run(data, "alone", *keys)))


def test_a_data_step_sees_all_pixels_normalised_on_every_rank(checkpoint):
    data = write_jsonl(
        Path("chats.jsonl"), [chat("q", "a", images=[noise_image(f"{n}.png", 64, 64, n) for n in (0, 1)])]
    )
    words = (*model_words(checkpoint("qwen3_vl")), f"data.train={data}", "train.global_batch=1", "data.workers=1")
    expected = torch.cat([image.pixels for image in encode_all(*words)[1][0].images])

    def data_step(batch, device):
        assert torch.equal(batch.images.pixels, expected) and expected.min() < 0
        Path(f"seen{os.environ['RANK']}").touch()
        return batch.to(device)

    train_on_ranks(*words, "parallel.pp=2", "run.dir=run", functions=StepFunctions(data_step=data_step))
    assert len(list(Path().glob("seen*"))) == 2 and len(lines_of("run")) == 1


@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4", "mllama", "smolvlm"])
def test_fast_decoding_keeps_the_tokens_and_nearly_the_pixels(kind, checkpoint):
    smooth = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    photo, turned = Image.fromarray(smooth).resize((1501, 1003), Image.Resampling.BICUBIC), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    photo.save("flat.jpg")
    photo.save("turned.jpg", exif=turned)
    data = write_jsonl(Path("chats.jsonl"), [chat("q", "a", images=[name]) for name in ("flat.jpg", "turned.jpg")])
    words = (*model_words(checkpoint(kind)), f"data.train={data}", "data.max_pixels=40000")
    exact, fast = (encode_all(*words, f"data.fast_decode={on}")[1] for on in (False, True))
    for theirs, ours in zip(exact, fast, strict=True):
        assert np.array_equal(ours.tokens, theirs.tokens)
        assert 0 < (ours.images[0].pixels - theirs.images[0].pixels).abs().mean() < 0.03
