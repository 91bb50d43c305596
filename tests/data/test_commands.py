"""`vlmkit data check`, `show` and `prepare`."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from megatron.energon import WorkerConfig
from megatron.energon.dataset_config import get_dataset_from_config

from tests.support.commands import vlmkit
from tests.support.data import conversations, encode_all, model_words, open_data
from tests.support.samples import chat, noise_image, write_jsonl, write_video
from vlmkit.data.tools import prepare


@pytest.fixture
def grounded():
    question = "<image><script>alert(1)</script>\x1b[2J"
    boxed = chat(question, "At <bbox>.", images=[noise_image("a.png", 100, 200)]) | {
        "objects": {"bbox": [[20, 50, 70, 75]]}
    }
    filmed = chat("q", "one", "<video>", "two") | {"video": write_video("a.mp4", 10)}
    filmed["messages"][1]["loss"] = False
    return write_jsonl(Path("data.jsonl"), [boxed, filmed, chat("<b>unanswered")])


def test_check_gives_lengths_packing_and_steps_with_no_weights(checkpoint):
    folder = shutil.copytree(checkpoint("qwen3_vl"), "model")
    (Path(folder) / "model.safetensors").write_bytes(b"")
    path = write_jsonl(Path("data.jsonl"), [chat("q" * 30, "a")] * 9)
    words = [*model_words(folder), f"data.train={path}", "data.seq_length=100", "train.global_batch=2"]
    outcome = vlmkit("data", "check", *words, "--json")
    result, length = outcome.json(), 30 + 1 + 2 * 5  # Each turn has two special tokens, a role and two line breaks.
    assert (result["samples"], result["problems"]) == (9, [])
    train = result["splits"]["train"]
    assert (train["lengths"]["median"], train["rows"], train["steps_per_epoch"]) == (length, 5, 3)
    assert train["packing_efficiency"] == pytest.approx(9 * length / 500)
    assert "73.8% full" in outcome.err and "3 per epoch" in outcome.err and "no problems in 9 samples" in outcome.err


def test_show_marks_supervised_text_and_counts_image_tokens(qwen, grounded):
    outcome = vlmkit("data", "show", *qwen, f"data.train={grounded}")
    assert (outcome.status, outcome.err) == (0, "")
    assert "<|vision_start|><|image_pad|>(x10)<|vision_end|>" in outcome.out
    assert "assistant\n[[At [100, 500, 350, 750].<|im_end|>]]" in outcome.out
    assert "assistant\none<|im_end|>" in outcome.out and "[[two<|im_end|>]]" in outcome.out
    assert "seconds><|vision_start|><|video_pad|>(x6)" in outcome.out
    assert "data.jsonl:3: has no assistant turn" in outcome.out
    assert "\x1b" not in outcome.out and "\\x1b[2J" in outcome.out
    second = vlmkit("data", "show", *qwen, f"data.train={grounded}", "--line", "2").out
    assert "video_pad" in second and "image_pad" not in second
    vlmkit("data", "show", *qwen, f"data.train={grounded}", "--line", "9").refused("no sample at line 9")


def test_the_page_holds_images_and_boxes_and_keeps_text_as_text(qwen, grounded):
    assert vlmkit("data", "show", *qwen, f"data.train={grounded}", "--html", "page.html").status == 0
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = lambda text: texts.append((tags[-1][0] if tags else None, text))
    parser.feed(Path("page.html").read_text())
    assert "script" not in dict(tags) and any("<script>alert(1)</script>" in text for _, text in texts)
    assert [found["src"][:15] for tag, found in tags if tag == "img"] == ["data:image/jpeg"] * (1 + 4)
    assert [found["style"] for _, found in tags if found.get("class") == "box"] == [
        "left:10%;top:50%;width:25%;height:25%"
    ]
    assert ("mark", "two<|im_end|>") in texts


def test_prepared_shards_give_the_samples_of_their_source(grounded):
    tooled = chat("q", "", "result", "a") | {"tools": [{"name": "f"}], "system": "s"}
    tooled["messages"][1] |= {"tool_calls": [{"name": "f", "arguments": {"x": 1.5}}], "reasoning_content": "hm"}
    tooled["messages"][2]["role"] = "tool"
    with grounded.open("a") as stream:
        stream.write(json.dumps(tooled))
    words = ["data", "prepare", f"data.train={grounded}", "--out", "new/shards"]
    vlmkit(*words).refused("data.jsonl:3", "data.on_error=skip")
    assert not list(Path("new").iterdir())
    outcome = vlmkit(*words, "data.on_error=skip")
    assert "4/4" in outcome.out and "data.jsonl:3" in outcome.out and "Wrote 3 train samples" in outcome.out
    vlmkit(*words).refused("not an empty folder")

    encoder, source = open_data("recipe=qwen3_vl_2b", "scale=tiny", f"data.train={grounded}")
    _, sharded = encode_all("recipe=qwen3_vl_2b", "scale=tiny", "data.train=new/shards")
    for direct, ours in zip(map(encoder.encode_sample, conversations(source)), sharded, strict=True):
        assert (direct.tokens.tolist(), direct.labels.tolist()) == (ours.tokens.tolist(), ours.labels.tolist())
        assert all(torch.equal(a.pixels, b.pixels) for a, b in zip(direct.images, ours.images, strict=True))


def test_prepare_keeps_the_held_out_split_in_shards_that_energon_loads(qwen):
    path = write_jsonl(Path("data.jsonl"), [chat("q", str(number)) for number in range(60)])
    words = [f"data.train={path}", "data.val_fraction=0.3"]
    outcome = vlmkit(
        "data", "prepare", *words, "--out", "shards", before=lambda: setattr(prepare, "_SHARD_SAMPLES", 16)
    )
    assert outcome.status == 0 and len(list(Path("shards").glob("train-*.tar"))) > 1
    for split in ("train", "val"):
        direct, sharded = (open_data(*qwen, *each, split=split)[1] for each in (words, ["data.train=shards"]))
        assert [each.turns for each in conversations(sharded)] == [each.turns for each in conversations(direct)]
        workers = WorkerConfig.default_worker_config(0)
        assert len(get_dataset_from_config(Path("shards").absolute(), split_part=split, worker_config=workers)) == len(
            direct.lengths
        )

    settings = Path("shards/.nv-meta/dataset.yaml")
    settings.write_text(settings.read_text().replace("vlmkit_format: 1", "vlmkit_format: 2"))
    vlmkit("train", *qwen, "data.train=shards").refused("newer vlmkit")


def test_prepare_holds_out_the_sample_that_training_would_where_chance_holds_out_none(qwen):
    path = write_jsonl(Path("data.jsonl"), [chat("q", str(number)) for number in range(5)])
    words = [f"data.train={path}", "data.val_fraction=0.000001"]
    assert "1 val" in vlmkit("data", "prepare", *words, "--out", "shards").out
    direct, sharded = (
        open_data(*qwen, *each, split="val")[1] for each in (words, ["data.train=shards", "data.val=shards"])
    )
    assert len(sharded.lengths) == 1
    assert [each.turns for each in conversations(sharded)] == [each.turns for each in conversations(direct)]

    assert vlmkit("data", "prepare", words[0], "--out", "whole").status == 0
    vlmkit("data", "check", *qwen, "data.train=whole", "data.val=whole").refused("no val split, and is trained on")

    write_jsonl(path, [chat("q", "a")])
    vlmkit("data", "prepare", *words, "--out", "one").refused("leaves nothing to train on")


def test_a_shard_that_was_cut_short_is_reported_by_sample(qwen):
    path = write_jsonl(Path("data.jsonl"), [chat("q", "a", images=[noise_image("a.png", 64, 64)])] * 3)
    vlmkit("data", "prepare", f"data.train={path}", "--out", "shards")
    shard = Path("shards/train-000000.tar")
    shard.write_bytes(shard.read_bytes()[:20_000])
    problems = list(open_data(*qwen, "data.train=shards")[1].problems())
    assert [problem.line for problem in problems] == [2, 3] and "the shard cannot be read" in problems[0].reason
