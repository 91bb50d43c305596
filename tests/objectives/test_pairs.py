"""Preference data as each trainer has it, and samples of the wrong kind for an objective."""

from pathlib import Path

import pytest

from tests.support.commands import vlmkit
from tests.support.data import conversations, model_words, open_data, read_samples
from tests.support.samples import noise_image, write_jsonl


def said(role, text):
    return {"role": role, "content": text}


def typed(role, text, *more):
    return {"role": role, "content": [*more, {"type": "text", "text": text}]}


ASKED, GOOD, BAD = said("user", "<image>What?"), said("assistant", "A cat"), said("assistant", "A dog")
TEXTS, IMAGE = {"chosen": "A cat", "rejected": "A dog"}, {"images": ["a.png"]}
FORMATS = {
    "TRL, as text": {"prompt": "What?", **TEXTS, **IMAGE},
    "TRL, as messages": {
        "prompt": [typed("user", "What?", {"type": "image", "text": None})],
        "chosen": [typed("assistant", "A cat")],
        "rejected": [typed("assistant", "A dog")],
        **IMAGE,
    },
    "TRL, as whole chats": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], **IMAGE},
    "UltraFeedback": {
        **{"prompt": "What?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        **{"score_chosen": 8.0, "score_rejected": 1.0, **IMAGE},
    },
    "LLaMA-Factory, ShareGPT": {
        "conversations": [{"from": "human", "value": "<image>What?"}],
        "chosen": {"from": "gpt", "value": "A cat"},
        "rejected": {"from": "gpt", "value": "A dog"},
        **IMAGE,
    },
    "LLaMA-Factory, Alpaca": {"instruction": "What?", "input": "", **TEXTS, **IMAGE},
    "ms-swift": {"messages": [ASKED, GOOD], "rejected_response": "A dog", **IMAGE},
    "ms-swift, with messages": {
        "messages": [ASKED, GOOD],
        "rejected_messages": [ASKED, BAD],
        "rejected_images": ["a.png"],
        **IMAGE,
    },
    "RLAIF-V": {
        **{"ds_name": "RLAIF-V", "image": "a.png", "question": "What?", **TEXTS, "origin_dataset": "VQAv2"},
        **{"origin_split": '{"model": "x", "type": "question_answering"}', "idx": "7", "image_path": "coco/7.jpg"},
    },
}


@pytest.fixture(autouse=True)
def images(in_temporary_folder):
    for seed, name in enumerate(("a.png", "b.png")):
        noise_image(Path(name), 40, 40, seed)


def pair_in(row, **keys):
    (found,) = read_samples(write_jsonl(Path("pairs.jsonl"), [row]), kind="pairs", **keys)
    return found


def assert_is_the_pair(sample):
    assert [(turn["role"], turn["parts"]) for turn in sample.turns] == [
        ("user", [None, "What?"]),
        ("assistant", ["A cat"]),
    ]
    assert [turn["parts"] for turn in sample.rejected] == [["A dog"]] and len(sample.images) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_pair(name):
    assert_is_the_pair(pair_in(FORMATS[name]).sample)


def test_other_columns_can_be_named_and_a_spreadsheet_and_shards_hold_pairs():
    Path("pairs.csv").write_text("Photo;Question;Better;Worse\na.png;What?;A cat;A dog\n")
    keys = {"answer_key": "Better", "rejected_key": "Worse", "image_key": "Photo"}
    assert_is_the_pair(read_samples(Path("pairs.csv"), kind="pairs", **keys)[0].sample)
    words = (f"data.{key}={value}" for key, value in keys.items())
    assert vlmkit("data", "prepare", "objective=dpo", "data.train=pairs.csv", *words, "--out", "shards").status == 0
    assert_is_the_pair(read_samples(Path("shards"), kind="pairs")[0].sample)


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"messages": [ASKED, GOOD], **IMAGE}, "Chats suit objective=sft"),
        ({"prompt": "What?", "chosen": "A", "rejected": "A"}, "the same answer"),
        ({"chosen": [said("user", "A?"), GOOD], "rejected": [said("user", "B?"), BAD]}, "other prompts"),
        (
            {"messages": [ASKED, GOOD], "rejected_response": "No", "rejected_images": ["b.png"], **IMAGE},
            "rejected_images",
        ),
        ({"messages": [ASKED, GOOD], "rejected_response": ["No", "Nor"], **IMAGE}, "a sample for each pair"),
        ({"input": "A knife?", "chosen": "No", "rejected": "Yes", **IMAGE}, "has two answers but no question"),
        ({"prompt": "What?", "rejected": "A"}, "does not end with an answer"),
    ],
)
def test_what_is_no_pair_is_named(row, phrase):
    assert phrase in pair_in(row).reason


def test_the_wrong_kind_is_named_with_the_objective_that_suits_it():
    pairs, prompts = (
        write_jsonl(Path(f"{name}.jsonl"), [row])
        for name, row in (("pairs", FORMATS["RLAIF-V"]), ("prompts", {"prompt": "What?", **IMAGE}))
    )
    for kind, needs_answer in (("chats", True), ("prompts", False)):
        assert "objective=dpo" in read_samples(pairs, needs_answer, kind)[0].reason
    assert "objective=grpo" in read_samples(prompts)[0].reason
    assert read_samples(prompts, False, "prompts")[0].sample.turns[-1]["open"]


def test_only_what_follows_the_shared_start_is_supervised_and_a_pair_is_never_cut(checkpoint):
    start, long = (
        [said("user", "Hi"), said("assistant", "Hello"), ASKED],
        [said("user", "More?"), said("assistant", "x" * 99)],
    )
    rows = [
        {"chosen": [*start, GOOD], "rejected": [*start, BAD], **IMAGE},
        {"chosen": [*start, GOOD, *long], "rejected": [*start, BAD], **IMAGE},
        {"prompt": "What?", "chosen": "x" * 60, "rejected": "y" * 60},
    ]
    data = write_jsonl(Path("pairs.jsonl"), rows)
    encoder, corpus = open_data(
        *model_words(checkpoint("qwen3_vl")),
        "objective=dpo",
        f"data.train={data}",
        "data.seq_length=110",
        "data.max_sample_length=110",
    )
    (pair,), problems = conversations(corpus), [problem.reason for problem in corpus.problems()]
    encoded = encoder.encode_sample(pair)
    assert encoder.text_of(encoded.labels[encoded.labels >= 0]) == "A cat<|im_end|>A dog<|im_end|>"
    assert corpus.lengths.tolist() == [len(encoded.tokens)] and len(encoded.images) == 1
    assert "too long" in problems[0] and "with both answers" in problems[1]
