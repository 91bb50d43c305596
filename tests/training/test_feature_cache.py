"""A frozen tower's output is kept: a hit changes no loss and skips all the work, and anything else is a miss."""

import errno
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import make_job, vlmkit
from tests.support.image_work import assert_same_losses, counted_run, write_shown
from tests.support.measuring import KINDS, fine_tune
from tests.support.samples import chat, noise_image, write_jsonl, write_video
from vlmkit.data import feature_store
from vlmkit.data.cache import entries
from vlmkit.engine.steps import StepFunctions

SHOWN = ["a", "", "bc", "a", "d", "cb"]
OFF, ON = "train.cache_features=false", "train.cache_features=true"
LORA = ("peft=lora", "freeze.vision=true", "freeze.projector=true")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def words(checkpoint, tmp_path):
    """Two epochs of three steps."""

    def of(kind="qwen3_vl", shown=SHOWN):
        common = [word for word in fine_tune(checkpoint(kind), write_shown(tmp_path, shown)) if "steps" not in word]
        return (*common, "data.pack=false", "train.epochs=2", "freeze.vision=true", "data.workers=0")

    return of


def stored(cache):
    return sorted(cache.glob("features-*/??/*"))


def cases():
    usual = {("smolvlm", "lora"), ("qwen3_vl", "projector")}
    for case in ((kind, trained) for kind in KINDS for trained in ("lora", "projector")):
        yield pytest.param(*case, marks=[] if case in usual else pytest.mark.exhaustive)


@pytest.mark.parametrize(("kind", "trained"), list(cases()))
def test_an_image_is_decoded_and_encoded_once_over_epochs_validations_and_runs(kind, trained, words, tmp_path, cache):
    common = (*words(kind), f"data.val={write_shown(tmp_path, ['b', 'e'], 'val')}", "train.val_every=3")
    common += LORA if trained == "lora" else ()
    without = counted_run(*common, OFF)
    assert not stored(cache) and len(without.decoded) > 12
    cold, warm = counted_run(*common, ON), counted_run(*common, ON, "data.workers=1")
    assert sorted(cold.decoded) == list("abcde") and 0 < cold.encoded < without.encoded / 2
    assert (warm.decoded, warm.encoded) == ([], 0)
    assert_same_losses(cold, without)
    assert_same_losses(warm, without)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl", "launcher.devices=4 parallel.tp=2 data.workers=1"),
        pytest.param("mllama", "parallel.cp=2 parallel.pp=2 freeze.projector=true", marks=pytest.mark.exhaustive),
        *(pytest.param(kind, "parallel.tp=2 parallel.cp=2", marks=pytest.mark.exhaustive) for kind in KINDS),
    ],
)
def test_ranks_share_the_cache(kind, layout, words, cache):
    common = (*words(kind), *layout.split())
    without, cold = counted_run(*common, OFF), counted_run(*common, ON)
    assert len(stored(cache)) == 4
    warm = counted_run(*common, ON)
    assert (warm.decoded, warm.encoded) == ([], 0)
    assert_same_losses(cold, without)
    assert_same_losses(warm, without)


def test_a_validations_answers_take_their_features_from_the_cache(words, tmp_path):
    common = (*words(), f"data.val={write_shown(tmp_path, ['b', 'e'], 'val')}", "eval.scorers=[anls]", ON)
    cold, warm = (counted_run(*common, "eval.max_new_tokens=2") for _ in range(2))
    assert cold.encoded > 0 and warm.encoded == 0


def test_ranks_that_find_different_entries_agree(words, monkeypatch):
    """As on two nodes, each with a disk of its own."""
    common, read = (*words(), "parallel.cp=2", ON), feature_store.FeatureStore.read
    cold = counted_run(*common)
    loses = lambda key: int(key, 16) % 2 == int(os.environ["RANK"])  # noqa: E731
    monkeypatch.setattr(feature_store.FeatureStore, "read", lambda self, key: None if loses(key) else read(self, key))
    again = counted_run(*common)
    assert again.encoded > cold.encoded
    assert_same_losses(again, cold)


def test_a_changed_image_setting_or_tower_misses(words, checkpoint, tmp_path):
    common = (*words(shown=["a", "b"]), *LORA, "train.epochs=1", ON)
    first = counted_run(*common)
    before = (tmp_path / "b.png").stat()
    noise_image(tmp_path / "b.png", 100, 50, seed=1)
    os.utime(tmp_path / "b.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = counted_run(*common)
    assert changed.decoded == ["b"] and changed.losses != pytest.approx(first.losses, rel=1e-5)
    for setting in ("data.max_pixels=2048", "train.precision=bf16", "data.fast_decode=true"):
        assert "b" in counted_run(*common, setting).decoded, setting

    def copy_with_changed(name, part):
        (file,) = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / name).glob("*.safetensors")
        tensors = load_file(file)
        tensors[next(key for key in tensors if part in key)].view(-1)[-1] += 0.01
        save_file(tensors, file, {"format": "pt"})
        return f"model.pretrained={tmp_path / name}"

    assert len(counted_run(*common, copy_with_changed("tower", "visual.blocks.1.mlp")).decoded) == 2
    assert len(counted_run(*common, copy_with_changed("projector", "visual.merger.linear_fc2")).decoded) == 2
    assert counted_run(*common, copy_with_changed("decoder", "language_model.layers"), "train.seed=1").decoded == []


@pytest.mark.exhaustive
def test_clips_of_one_video_are_told_apart(checkpoint, tmp_path):
    write_video(tmp_path / "film.mp4", 40)

    def sample(start):
        video = {"type": "video", "video": "film.mp4", "video_start": start, "video_end": start + 2}
        return {"messages": [{"role": "user", "content": [video]}, chat("", "Noise.")["messages"][1]]}

    data = write_jsonl(tmp_path / "clips.jsonl", [sample(0), sample(2), sample(0)])
    common = (*fine_tune(checkpoint("qwen3_vl"), data), "data.pack=false", "freeze.vision=true")
    without, cold = counted_run(*common, OFF), counted_run(*common, ON)
    assert len(stored(tmp_path / "cache")) == 2 and cold.encoded < without.encoded / 2
    assert_same_losses(cold, without)


@pytest.mark.parametrize(
    ("more", "functions"),
    [
        (["freeze.vision=false"], {}),
        (["peft=lora", "freeze.vision=false"], {}),
        ([], {"data_step": lambda batch, device: batch.to(device)}),
        ([], {"model_transform": lambda chunk: None}),
    ],
)
def test_it_is_not_used_where_features_may_change(more, functions, words, cache, capfd):
    run = counted_run(*words(shown=["a", "b"]), *more, ON, functions=StepFunctions(**functions))
    assert sorted(run.decoded) == list("aabb") and not list(cache.glob("features*"))
    assert "train.cache_features has no effect" in capfd.readouterr().out


@pytest.mark.exhaustive
def test_a_bad_image_is_never_cached_as_a_blank_one(words, tmp_path, cache):
    common = (*words(shown=["ab", "b", "c", "a"]), "data.on_error=skip", "data.max_skipped=1", "parallel.cp=2")
    content = (tmp_path / "b.png").read_bytes()
    (tmp_path / "b.png").write_bytes(content[:100] + bytes(200) + content[300:])  # Only decoding finds that.
    without, cold, warm = (counted_run(*common, switch) for switch in (OFF, ON, ON))
    assert len(stored(cache)) == 2 and set(warm.decoded) == {"b"}
    assert_same_losses(cold, without)
    assert_same_losses(warm, without)


def test_a_kill_in_a_write_and_damaged_files_cost_only_misses(words, cache, monkeypatch):
    common, write = (*words(), ON), feature_store.FeatureStore._write_file

    class Fatal(bytes):
        def __buffer__(self, flags):
            os.kill(os.getpid(), signal.SIGKILL)

    def dying(self, path, values, *rest):
        write(self, path, *((values, *rest) if len(stored(cache)) < 3 else (values, Fatal(b"".join(rest)))))

    with monkeypatch.context() as patch, pytest.raises(pytest.fail.Exception, match="-9"):
        patch.setattr(feature_store.FeatureStore, "_write_file", dying)
        counted_run(*common)
    _, flipped, cut = (path for path in stored(cache) if not path.suffix)
    assert len(stored(cache)) == 4
    flipped.write_bytes(bytes([(content := flipped.read_bytes())[0] ^ 1]) + content[1:])
    cut.write_bytes(cut.read_bytes()[:1000])
    again = counted_run(*common)
    assert len(again.decoded) == 3 and counted_run(*common).decoded == []
    assert_same_losses(again, counted_run(*common, OFF))


@pytest.mark.parametrize("number", [errno.ENOSPC, pytest.param(errno.EROFS, marks=pytest.mark.exhaustive)])
def test_a_disk_that_takes_no_more_warns_once_and_still_serves(number, words, cache, monkeypatch, capfd):
    counted_run(*words(shown=["a", "b"]), ON)
    without = counted_run(*words(), OFF)

    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "truncate", refuse)
    if number == errno.EROFS:
        monkeypatch.setattr(feature_store, "open_growing", refuse)
        monkeypatch.setattr(feature_store.os, "utime", refuse)
    run = counted_run(*words(), ON)
    assert set(run.decoded) == set("cd") and len(stored(cache)) == 2
    assert capfd.readouterr().out.count(f"takes no more ({os.strerror(number)})") == 1
    assert_same_losses(run, without)


def test_the_bound_holds_over_towers_and_the_longest_unused_go_first(cache):
    said, rows = [], torch.arange(1000.0).view(10, 100)  # One block with its trailer.

    def fill(tower, keys, blocks=3):
        store = feature_store.FeatureStore(tower * 24, "a test", torch.float32, blocks * 4096, said.append)
        store.write({key * 8: rows for key in keys})
        store.wait()
        return store

    old = fill("a", "1234")
    assert [path.name[0] for path in stored(cache)] == list("123")  # A run never evicts its own.
    assert len(said) == 1 and "train.feature_cache_gb" in said[0]
    for age, path in enumerate(stored(cache)):
        os.utime(path, (age, age))
    assert torch.equal(old.read("1" * 8), rows)
    fill("b", "56")
    assert [path.name[0] for path in stored(cache)] == list("156") and len(said) == 1
    assert sum(entry.bytes for entry in entries()) <= 3 * 4096
    for age, path in enumerate(stored(cache)):
        os.utime(path, (age, age))
    fill("c", "7", blocks=0)
    fill("c", "8", blocks=1)  # A smaller bound takes only the room that it needs.
    assert [path.name[0] for path in stored(cache)] == list("568")


def test_it_leaves_half_of_the_disk(cache, monkeypatch):
    usage, said = shutil.disk_usage("."), []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=(4 - len(stored(cache))) * 4096))
    store = feature_store.FeatureStore("a" * 24, "a test", torch.float32, 1e9, said.append)
    store.write({key * 8: torch.ones(2, 2) for key in "1234"})
    store.wait()
    assert len(stored(cache)) == 2 and "half of the disk" in said[0]


def test_a_command_with_no_recipe_caches_and_vlmkit_cache_lists_and_clears(checkpoint, tmp_path, cache):
    words = (f"model.pretrained={checkpoint('smolvlm')}", f"data.train={write_shown(tmp_path, SHOWN)}", "peft=lora")
    outcome = vlmkit("train", *words, "train.steps=1", "train.global_batch=6", "model.backend=torch")
    assert "the frozen tower's output is cached" in outcome.out, outcome
    (listed,) = (entry for entry in vlmkit("cache", "--json").json() if "image features" in entry["what"])
    assert listed["bytes"] == sum(path.stat().st_size for path in stored(cache)) and len(stored(cache)) == 4
    assert vlmkit("cache", "clear").status == 0 and not stored(cache)
    assert make_job("recipe=demo").config.train.cache_features is False
    vlmkit("train", *words, "train.cache_features=maybe").refused("auto, true or false")
