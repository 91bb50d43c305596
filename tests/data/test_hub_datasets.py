"""`hf://datasets/OWNER/NAME`, against a hub on loopback."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support.commands import make_job, vlmkit
from tests.support.containers import write_csv, write_parquet
from tests.support.data import conversations, open_data
from tests.support.hub import mock_hub
from tests.support.samples import chat, noise_image
from vlmkit.base import hub as client
from vlmkit.base.errors import InputError

URL = "hf://datasets/us/cards"
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: en/validation-*}
  - {split: testmini, path: [en/testmini-*]}
- config_name: fr
  data_dir: fr
---
# Cards
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_answers", {})
    with mock_hub(tmp_path / "hub", monkeypatch) as hub:
        for name in ("en/train-0", "en/train-1", "en/validation-0", "en/testmini-0", "fr/train"):
            write_parquet(f"cards/{name}.parquet", [chat("q", name)])
        Path("cards/README.md").write_text(CARD)
        hub.commit = hub.publish("datasets/us/cards", Path("cards"))
        yield hub


def answers(qwen, *words, split="train"):
    return [each.turns[1]["parts"][0] for each in conversations(open_data(*qwen, *words, split=split)[1])]


def test_only_the_subsets_split_is_fetched_and_the_cache_then_serves_offline(hub, qwen, monkeypatch):
    words = [f"data.train={URL}", "data.subset=en"]
    assert answers(qwen, *words) == ["en/train-0", "en/train-1"]
    assert sorted(hub.downloads) == ["README.md", "en/train-0.parquet", "en/train-1.parquet"]
    assert answers(qwen, *words, split="val") == ["en/validation-0"]
    assert answers(qwen, *words, "data.val_split=testmini", split="val") == ["en/testmini-0"]
    assert answers(qwen, f"data.train={URL}", "data.subset=fr") == ["fr/train"]
    assert answers(qwen, f"data.val={URL}/en/testmini-*", split="val") == ["en/testmini-0"]
    client._answers.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answers(qwen, *words) == ["en/train-0", "en/train-1"]


def test_a_folder_of_images_with_no_card_brings_its_images(hub, qwen):
    for split in ("train", "test"):
        Path(f"photos/{split}").mkdir(parents=True)
        noise_image(f"photos/{split}/a.png", 32, 32)
        write_csv(f"photos/{split}/metadata.csv", [{"file_name": "a.png", "text": split}])
    hub.publish("datasets/us/photos", Path("photos"))
    assert answers(qwen, "data.train=hf://datasets/us/photos") == ["train"]
    assert sorted(hub.downloads) == ["train/a.png", "train/metadata.csv"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"data.train={URL}", "several subsets; set data.subset to en or fr"),
        (f"data.train={URL} data.subset=de", "no subset de"),
        (f"data.train={URL} data.subset=en data.split=test", "to train, validation or testmini"),
        (f"data.train={URL}@v9", "no revision v9"),
        ("data.train=hf://datasets/us/absent", "no such dataset, or it is private"),
        ("data.train=hf://us/cards", "write hf://datasets/OWNER/NAME"),
    ],
)
def test_what_the_hub_does_not_have_is_named(hub, qwen, words, said):
    with pytest.raises(InputError, match=said):
        open_data(*qwen, *words.split())


def test_a_run_keeps_its_commit_when_the_dataset_moves_on(hub, qwen):
    words = [*qwen, f"data.train={URL}", "data.subset=fr", "run.dir=run", "train.steps=1", "train.global_batch=1"]
    outcome = vlmkit("train", *words)
    assert outcome.status == 0 and f"{URL}@{hub.commit} (train split)" in outcome.out, outcome.err
    newer = hub.publish("datasets/us/cards", Path("cards"))
    assert make_job(*words).config.data.train == f"{URL}@{hub.commit}"
    assert make_job(*words, "run.dir=new").config.data.train == f"{URL}@{newer}"
