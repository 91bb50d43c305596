"""What is held out where there is no recipe, which samples were trained on, and what scorers get of a sample."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support.commands import vlmkit
from tests.support.data import conversations, model_words, open_data
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.data.fingerprints import lots_by_image
from vlmkit.engine.inputs import overlap_lines


@pytest.fixture
def model(checkpoint):
    return f"model.pretrained={checkpoint('qwen3_vl')}"


def chosen_share(*words):
    outcome = vlmkit("train", "--dry-run", "launcher.accelerator=cpu", *words)
    assert outcome.status == 0, outcome.err
    return yaml.safe_load(outcome.out)["data"]["val_fraction"]


def test_a_small_share_is_held_out_that_has_no_image_of_the_rest(model):
    samples = []
    for number in range(60):  # Each has two questions, and a copy under another name has a third.
        image = noise_image(Path(f"{number}.png"), 32, 32, seed=number)
        names = (image, image, shutil.copy(image, f"copy{number}.png"))
        samples += [chat(f"<image>{asked}?", str(number), images=[name]) for asked, name in enumerate(names)]
    words = (model, f"data.train={write_jsonl(Path('a.jsonl'), samples)}")
    share = f"data.val_fraction={chosen_share(*words)}"
    train, val = (open_data(*words, share, split=split)[1] for split in ("train", "val"))
    trained, held = ({each.turns[-1]["parts"][0] for each in conversations(corpus)} for corpus in (train, val))
    assert 0 < len(held) <= 12 and trained | held == set(map(str, range(60))) and not trained & held
    assert overlap_lines(val, train.questions(), train.media()[:, 1]) == []

    train, val = (open_data(*words, share, "data.val_by=sample", split=split)[1] for split in ("train", "val"))
    ((_, warning),) = overlap_lines(val, train.questions(), train.media()[:, 1])
    assert "with an image that is trained on" in warning and Path(conversations(val)[0].source).name in warning
    assert [chosen_share(*words, key) for key in ("data.val=a.jsonl", "data.val_fraction=0", "recipe=demo")] == [0] * 3


def test_nothing_is_held_out_where_all_samples_share_an_image(model):
    image = noise_image(Path("a.png"), 32, 32)
    write_jsonl(Path("a.jsonl"), [chat(f"<image>{number}?", "x", images=[image]) for number in range(40)])
    assert chosen_share(model, "data.train=a.jsonl") == 0


def test_samples_that_are_linked_by_images_share_a_lot():
    first, second = [[0, 7], [1, 9], [1, 7], [2, 5]], [[0, 3], [0, 9], [1, 8]]
    lots = lots_by_image([np.array(each, np.uint64).reshape(-1, 2) for each in (first, [], second)])
    assert [each.tolist() for each in lots] == [[3, 3, 5], [], [3, 8]]


@pytest.mark.parametrize("weights", [[0.7, 0.2, 0.1], [14, 4, 2]])
def test_weights_become_ten_votes(weights, checkpoint):
    write_jsonl(Path("a.jsonl"), [{"question": "?", "answers": ["a", "b", "c"], "answer_weights": weights}])
    (sample,) = conversations(open_data(*model_words(checkpoint("qwen3_vl")), "data.train=a.jsonl")[1])
    assert "".join(sample.references) == "aaaaaaabbc"


def test_accepted_answers_and_columns_outlast_preparing(checkpoint):
    rows = [
        {"question": "?", "answers": [{"answer": "a"}, {"answer": "b"}, {"answer": "b"}], "Kind": {"deep": [1.5]}},
        chat("?", "a") | {"answers": ["a", 2]},
    ]
    write_jsonl(Path("a.jsonl"), rows)
    assert vlmkit("data", "prepare", "data.train=a.jsonl", "--out", "shards").status == 0
    for source in ("a.jsonl", "shards"):
        first, second = conversations(open_data(*model_words(checkpoint("qwen3_vl")), f"data.train={source}")[1])
        assert (first.references, first.columns, second.references) == (["a", "b", "b"], rows[0], ["a", "2"])
