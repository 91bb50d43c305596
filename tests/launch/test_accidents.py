"""What befalls runs in ordinary use, each through the command."""

import fcntl
import os
import shutil
import signal
import sys
import tempfile
import termios
from pathlib import Path

import pytest

from tests.support.commands import vlmkit
from tests.support.runs import (
    Started,
    assert_same_tensors,
    lines_of,
    saved_steps,
    saved_tensors,
    short_run,
    untimed,
    write_samples,
)
from vlmkit.training.module import VisionLanguageModule

ENDLESS = ("train.steps=100000", "checkpoint.every=0")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def on_a_terminal(*words, nohup=False):
    """Return the job, and the window's end of its terminal."""
    window, terminal = os.openpty()

    def attach():
        os.close(window)
        os.setsid()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(terminal, stream.fileno())
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)

    job = Started(*words, before=attach)
    os.close(terminal)
    return job, window


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_run_saves_when_its_terminal_closes(data, ranks):
    job, window = on_a_terminal("train", *short_run(data, "run", *ENDLESS, f"launcher.devices={ranks}"))
    with job:
        job.wait_for(lambda: lines_of("run"))
        os.close(window)
        assert job.finish().status == 1
    assert saved_steps("run") == [lines_of("run")[-1]["step"]]
    assert "Stopped by SIGHUP" in vlmkit("jobs", "logs", "run").out


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_under_nohup_it_goes_on(data, ranks):
    words = short_run(data, "run", *ENDLESS, f"launcher.devices={ranks}")
    job, window = on_a_terminal("train", *words, nohup=True)
    with job:
        steps = len(job.wait_for(lambda: lines_of("run")))
        os.close(window)
        job.wait_for(lambda: len(lines_of("run")) > steps + 10)
        assert not saved_steps("run")


@pytest.mark.parametrize("harm", ["deleted", pytest.param("damaged", marks=pytest.mark.exhaustive)])
def test_a_lost_image_costs_no_step_and_moves_no_other_sample(harm, cache, monkeypatch):
    data, image, begin = write_samples(Path("data")), Path("data/33.png"), VisionLanguageModule.on_train_start
    words = ("train.steps=16", "checkpoint.every=0")
    assert vlmkit("train", *short_run(data, "whole", *words)).status == 0

    def harming(module):
        begin(module)
        image.unlink() if harm == "deleted" else image.write_bytes(b"no image")

    with monkeypatch.context() as patch:
        patch.setattr(VisionLanguageModule, "on_train_start", harming)
        outcome = vlmkit("train", *short_run(data, "run", *words))
    (step,) = saved_steps("run")
    outcome.refused("chats.jsonl:34", "33.png", "data.on_error=skip", f"Saved run/checkpoints/step_{step}")
    assert untimed(lines_of("run")) == untimed(lines_of("whole"))[:step]

    shutil.copytree("run", "elsewhere")
    assert vlmkit("train", *short_run(data, "run", *words, "data.on_error=skip", "data.workers=1")).status == 0
    whole, lines = lines_of("whole"), lines_of("run")
    skips = [line.get("skipped_samples", 0) for line in lines]
    assert skips[step] == 1 and sum(skips) > 1  # Once in each epoch.
    assert [line["samples"] + skip for line, skip in zip(lines, skips, strict=True)] == [x["samples"] for x in whole]
    assert [x["tokens"] == y["tokens"] for x, y in zip(lines, whole, strict=True)] == [not skip for skip in skips]

    shutil.rmtree(cache)
    outcome = vlmkit("train", *short_run(data, "elsewhere", *words, "data.on_error=skip"))
    assert outcome.status == 0 and "1 sample of this run can no longer be read" in outcome.out, outcome.err
    assert untimed(lines_of("elsewhere")) == untimed(lines)
    assert_same_tensors(saved_tensors("elsewhere"), saved_tensors("run"))

    data.write_text(data.read_text().replace("59?", "95?"))
    vlmkit("train", *short_run(data, "run", "train.steps=17", "data.on_error=skip")).refused("other settings")


def test_a_copy_of_a_run_resumes_by_itself(data):
    def contents(folder):
        return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    assert vlmkit("train", *short_run(data, "run", "train.steps=2")).status == 0
    before = contents("run")
    shutil.copytree("run", "copy")
    assert vlmkit("train", "recipe=copy/config.yaml", "train.steps=3").status == 0
    assert contents("run") == before and saved_steps("copy") == [2, 3]
    assert f"dir: {Path('copy').absolute()}\n" in Path("copy/config.yaml").read_text()


def test_the_cache_is_listed_and_cleared_but_for_what_is_in_use(data, cache):
    other = write_samples(Path("other"), 4)
    assert vlmkit("data", "check", *short_run(other, "run")).status == 0
    (cache / "notes").mkdir()
    with Started("train", *short_run(data, "run", *ENDLESS)) as job:
        job.wait_for(lambda: lines_of("run"))
        listed = vlmkit("cache", "--json").json()
        assert {entry["what"] for entry in listed} == {f"the index of {path.absolute()}" for path in (data, other)}
        assert all(entry["bytes"] > 500 for entry in listed) and str(data) in vlmkit("cache").out
        assert vlmkit("cache", "clear", "--older-than", 1, "--json").json() == []
        assert f"Kept the index of {data}" in vlmkit("cache", "clear").out
        assert len(vlmkit("cache", "--json").json()) == 1
    assert vlmkit("cache", "clear").status == 0
    assert [path.name for path in cache.iterdir() if path.is_dir()] == ["notes"]


def test_a_damaged_index_is_built_again(data, cache):
    expected = vlmkit("data", "check", *short_run(data, "run"), "--json").json()
    (index,) = cache.glob("index-*-0")
    harms = {"lengths.bin": lambda content: bytes(len(content)), "samples.jsonl": lambda content: content[:99]}
    for name, harm in (harms | {"entry.json": lambda content: b""}).items():
        (index / name).write_bytes(harm((index / name).read_bytes()))
        assert vlmkit("data", "check", *short_run(data, "run"), "--json").json() == expected


def test_a_home_that_cannot_be_written_stops_no_run(data, tmp_path, monkeypatch):
    for name in ("VLMKIT_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/proc/no-home")  # Permissions would not hold root back.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = vlmkit("train", *short_run(data, "run", "train.steps=1"))
    assert outcome.status == 0 and "cannot be written" in outcome.out and "VLMKIT_CACHE" in outcome.out
    (entry,) = vlmkit("cache", "--json").json()
    assert Path(entry["folder"]).is_relative_to(tmp_path)
