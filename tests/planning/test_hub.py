"""Hub ids, against a hub on loopback. Each command runs in a process of its own, and shares only the cache."""

import json
import os
import pty
import shutil
import sys
import termios
import time
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_checkpoint
from tests.support.commands import step_metrics, vlmkit
from tests.support.hub import TOKEN, mock_hub, point_at, use_cache
from tests.support.ranks import free_port, run_alone, run_ranks
from vlmkit.job.job import Task
from vlmkit.launch.start import prepare
from vlmkit.runs.checkpoint_files import _state_checksum

NAME = "someone/small"
UNREAD = ("README.md", "trainer_state.json", "original/params.json", "original/tokenizer.model", "onnx/config.json")
FROM_HUB = ("recipe=demo", f"model.pretrained={NAME}")
ASK = ("--prompt", "q", "--max-new-tokens", "8")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmkit.base.hub._PATIENCE_SECONDS_IF_CACHED", 10)  # The machine may be busy.
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def first(checkpoint):
    return checkpoint("qwen3_vl")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """Other weights, and a template that no command survives."""
    folder = tmp_path_factory.mktemp("second")
    make_checkpoint("qwen3_vl", folder, seed=1)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('the second template') }}")
    return folder


def prepared(*words):
    """Return the model's keys once all is checked and downloaded, where `train` would start its ranks."""
    return run_alone(lambda: prepare(words, Task.TRAIN).config.model)


def short(chats, *more):
    batch = ("train.global_batch=1", "train.micro_batch=1")
    return (*FROM_HUB, f"data.train={chats}", "data.workers=0", *batch, "run.dir=run", *more)


def recorded():
    return yaml.safe_load(Path("run/config.yaml").read_text())["model"]


def succeeds(*words):
    outcome = vlmkit(*words)
    assert outcome.status == 0, outcome.err
    return outcome


def test_a_run_keeps_its_commit_after_the_branch_has_moved(hub, first, second, chats, tmp_path, monkeypatch):
    commit = hub.publish(NAME, first, ref="stable")
    words = short(chats, "peft=lora", "model.revision=stable")
    succeeds("train", *words, "train.steps=1")
    assert (recorded()["revision"], recorded()["commits"]) == (commit, {NAME: commit})
    later = hub.publish(NAME, second, ref="stable")
    hub.refs[NAME, "main"] = later

    hub.forget_requests()
    succeeds("train", *words, "train.steps=2")
    assert hub.requests == [] and len(step_metrics("run")) == 2 and recorded()["revision"] == commit
    assert prepared("recipe=run/config.yaml").revision == prepared(*short(chats, "peft=lora")).revision == commit
    vlmkit("train", *words, "model.revision=main").refused(f"model.revision={commit}", later, "another run.dir")
    assert "model.safetensors" not in hub.downloads
    assert prepared(*words, "run.dir=new").revision == later

    # LoRA's checksums refuse any other weights, and the second template any command at all.
    for command in (
        ("generate", "run", *ASK),
        ("eval", "recipe=run/config.yaml", f"data.val={chats}"),
        ("export", "run", "adapter", "--adapter"),
    ):
        use_cache(tmp_path / f"cache of {command[0]}", monkeypatch)
        hub.forget_requests()
        succeeds(*command)
        assert hub.requests and all(commit in request for request in hub.requests)

    moved = prepared("recipe=run/config.yaml", f"model.pretrained={first}")
    assert (moved.revision, moved.commits) == (None, None)


def test_parts_and_the_processor_keep_their_commits_too(hub, first, second, chats, tmp_path, monkeypatch):
    names = {"vision_from": "someone/tower", "processor": "someone/processor"}
    commits = {name: hub.publish(name, first) for name in names.values()}
    words = short(chats, f"model.pretrained={first}", *(f"model.{key}={name}" for key, name in names.items()))
    succeeds("train", *words, "train.steps=1")
    for name in commits:
        hub.publish(name, second)
    use_cache(tmp_path / "another cache", monkeypatch)
    hub.forget_requests()
    succeeds("train", *words, "train.steps=2")
    assert recorded()["commits"] == commits and recorded()["revision"] is None
    assert "tokenizer.json" in hub.downloads and "model.safetensors" not in hub.downloads  # The checkpoint has all.


def test_a_run_that_records_no_commit_resumes_and_then_records_one(hub, first, chats):
    commit, words = hub.publish(NAME, first), short(chats, "peft=lora")
    succeeds("train", *words, "train.steps=1")
    config, state_file = yaml.safe_load(Path("run/config.yaml").read_text()), Path("run/checkpoints/step_1/state.json")
    state = json.loads(state_file.read_text())
    del config["model"]["revision"], config["model"]["revision_name"], config["model"]["commits"]
    del state["identity"]["commits"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    state_file.write_text(json.dumps(state | {"crc32": _state_checksum(state)}))
    assert prepared(*words).revision == commit
    succeeds("train", "recipe=run/config.yaml", "train.steps=2")
    assert recorded()["revision"] == commit and [line["step"] for line in step_metrics("run")] == [1, 2]


def test_a_revision_picks_the_config_and_the_weights(hub, first, checkpoint):
    hub.publish(NAME, checkpoint("llama4"))
    commit = hub.publish(NAME, first, ref="refs/pr/1")
    model = prepared(*FROM_HUB, "model.revision=refs/pr/1")
    assert (model.revision, model.architecture["model_type"]) == (commit, "qwen3_vl")
    assert succeeds("generate", NAME, f"model.revision={commit}", *ASK).out == succeeds("generate", first, *ASK).out


def test_a_revision_is_refused_where_it_has_no_effect(hub, first):
    vlmkit("train", "recipe=demo", "model.revision=v1").refused("model.revision=v1 has no effect")
    vlmkit("plan", "recipe=demo", f"model.pretrained={first}", "model.revision=v1").refused("model.revision=v1", first)
    vlmkit("generate", first, "model.revision=v1", *ASK).refused("model.revision=v1 has no effect", first)


def test_a_shipped_recipe_plans_and_rehearses_without_the_hub(hub):
    words = ("recipe=qwen3_vl_2b", "model.revision=v1", "launcher.check_fit=false")
    succeeds("plan", *words)
    assert yaml.safe_load(succeeds("train", *words, "--dry-run").out)["model"]["revision"] == "v1"
    assert prepared(*words, "scale=tiny").revision is None
    assert hub.requests == []


def test_only_what_is_read_is_downloaded_and_the_branch_is_asked_for_once(hub, first):
    hub.publish(NAME, first, extra=UNREAD)
    succeeds("plan", *FROM_HUB)
    succeeds("train", *FROM_HUB, "--dry-run")
    assert hub.downloads == ["config.json"]
    prepared(*FROM_HUB)
    assert sorted(hub.downloads) == sorted(path.name for path in first.iterdir())
    hub.forget_requests()
    prepared(*FROM_HUB, "parallel=auto")
    assert hub.requests == [f"HEAD /{NAME}/resolve/main/config.json"]


def test_a_tower_is_taken_without_the_shards_of_its_language_model(hub, first, tmp_path):
    folder = shutil.copytree(first, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(first / "model.safetensors")
    homes = {name: "tower.safetensors" if ".visual." in name else "text.safetensors" for name in tensors}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    hub.publish(NAME, folder)
    prepared("recipe=demo", f"model.pretrained={first}", f"model.vision_from={NAME}")
    assert [file for file in hub.downloads if file.endswith(".safetensors")] == ["tower.safetensors"]


def test_processes_that_share_a_cache_download_each_file_once(hub, first):
    commit = hub.publish(NAME, first)
    assert run_ranks(3, lambda: prepare(FROM_HUB, Task.TRAIN).config.model.revision) == [commit] * 3
    assert sorted(hub.downloads) == sorted(path.name for path in first.iterdir())


def test_the_download_shows_a_bar_on_the_terminal(hub, first):
    hub.publish(NAME, first)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))

    def on_terminal():
        os.dup2(terminal, 2)
        sys.stderr = os.fdopen(2, "w")

    assert vlmkit("generate", NAME, *ASK, before=on_terminal).status == 0
    os.close(terminal)
    with os.fdopen(screen, "rb") as stream:
        shown = stream.read1(1 << 16).decode(errors="replace")
    assert f"Downloading the weights of {NAME}" in shown and "%|" in shown


def cut_off(how, hub, monkeypatch):
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif how == "refused":
        point_at(f"http://127.0.0.1:{free_port()}", monkeypatch)
    elif how == "silent":
        hub.silent = True
        monkeypatch.setattr("vlmkit.base.hub._PATIENCE_SECONDS", 0.5)
        monkeypatch.setattr("vlmkit.base.hub._PATIENCE_SECONDS_IF_CACHED", 0.5)
    elif how == "gated":
        hub.gated.add(NAME)
    else:
        hub.status = 503
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**6)
    hub.forget_requests()


CAUSES = {
    "offline": ("HF_HUB_OFFLINE is set", f"hf download {NAME}"),
    "refused": ("out of reach", "refused", "HF_ENDPOINT"),
    "silent": ("no answer in 0.5 seconds", "HF_ENDPOINT"),
    "gated": ("is gated", "hf auth login"),
    "down": ("HTTP 503",),
}


@pytest.mark.parametrize("how", CAUSES)
def test_without_the_hub_a_cached_model_serves_and_another_is_refused_at_once(how, hub, first, tmp_path, monkeypatch):
    commit = hub.publish(NAME, first, extra=UNREAD)
    for path in first.iterdir():  # As transformers fills it: file by file, with no list of what else there is.
        hf_hub_download(NAME, path.name)
    cut_off(how, hub, monkeypatch)
    assert prepared(*FROM_HUB).revision == commit
    assert len(hub.requests) <= 1
    use_cache(tmp_path / "empty", monkeypatch)
    started = time.monotonic()
    vlmkit("train", *FROM_HUB).refused(f"model.pretrained={NAME}", *CAUSES[how])
    assert time.monotonic() - started < 15  # The client's retries alone take 23 seconds.


def test_a_partly_filled_cache_serves_offline_or_names_what_it_lacks(hub, first, monkeypatch):
    hub.publish(NAME, first, extra=(*UNREAD, "merges.txt"))
    folder = Path(snapshot_download(NAME, ignore_patterns=["original/*", "merges.txt"]))
    cut_off("offline", hub, monkeypatch)
    assert "Using the cached commit" in succeeds("generate", NAME, *ASK).err
    for file in ("model.safetensors", "chat_template.jinja"):
        (folder / file).unlink()
        vlmkit("train", *FROM_HUB).refused(f"cached without {file}", "HF_HUB_OFFLINE")


def test_planning_a_newer_commit_leaves_the_cached_one_for_offline_use(hub, first, second, monkeypatch):
    def offline_revision():
        with monkeypatch.context() as patch:
            cut_off("offline", hub, patch)
            return prepared(*FROM_HUB).revision

    old = hub.publish(NAME, first)
    prepared(*FROM_HUB)
    new = hub.publish(NAME, second)
    succeeds("plan", *FROM_HUB)
    assert offline_revision() == old
    prepared(*FROM_HUB)
    assert offline_revision() == new


def test_a_wrong_name_or_revision_is_told_apart_and_a_token_opens_a_gate(hub, first, monkeypatch):
    commit = hub.publish(NAME, first)
    vlmkit("generate", "someone/else", *ASK).refused("someone/else", "no such model", "hf auth login")
    for revision in ("v9", "9" * 40):
        vlmkit("train", *FROM_HUB, f"model.revision={revision}").refused(f"no revision {revision}", "model.revision")
    hub.gated.add(NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert prepared(*FROM_HUB).revision == commit


@pytest.mark.exhaustive
def test_launched_ranks_ask_the_hub_nothing(hub, first, chats):
    hub.publish(NAME, first)
    outcome = succeeds("train", *short(chats, "launcher.devices=2", "train.global_batch=2", "train.steps=1"))
    assert "Downloading the weights" in outcome.err
    assert hub.requests[-1].endswith("/model.safetensors") and hub.downloads.count("model.safetensors") == 1


def test_a_hub_that_stalls_after_its_first_answer_is_given_up_on(hub, checkpoint, monkeypatch):
    hub.publish(NAME, checkpoint("qwen3_vl"))
    hub.lists_nothing = True
    monkeypatch.setattr("vlmkit.base.hub._PATIENCE_SECONDS", 3)
    vlmkit("plan", f"model.pretrained={NAME}").refused("no answer in 3 seconds")
