"""Each key of a sample is used, or listed as not read, or makes the sample bad until the user says what is meant."""

import base64
import json
import shlex
from pathlib import Path

import pytest

from tests.support.commands import make_job, vlmkit
from tests.support.containers import write_csv, write_parquet
from tests.support.data import contents, read_samples, texts
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.config.compose import compose
from vlmkit.data.conversation import Problem

ASKED = {"image": "a.png", "question": "Q", "answer": "A."}
COLOURS = {"image": "a.png", "question": "Q", "options": ["green", "red", "blue"]}
LISTED = "[image]Q\nA. green\nB. red\nC. blue"


@pytest.fixture(autouse=True)
def images(in_temporary_folder):
    return {name: noise_image(Path(name), 32, 40, seed).read_bytes() for seed, name in enumerate(["a.png", "b.png"])}


def read(row, **keys):
    (parsed,) = read_samples(write_jsonl(Path("row.jsonl"), [row]), **keys)
    return parsed


def refusal(row, **keys):
    problem = read(row, **keys)
    assert isinstance(problem, Problem), problem
    return problem.reason


@pytest.mark.parametrize(
    "extra",
    [
        {"label": False},
        {"kto_tag": "FALSE"},
        {"Is Correct": 0},
        {"review": "wrong"},
        {"is_hallucinated": True},
        {"reward": -0.5},
        {"rating": 1},
        {"meta": {"accepted": "no"}},
        {"second": "b.png"},
        {"image_2": "missing.png"},
        {"clip": "a.mp4"},
        {"speech": "a.wav"},
        {"meta": {"choices": ["x", "y"]}},
        {"other": [{"role": "assistant", "content": "Worse."}]},
        {"alternatives": ["A.", "B."]},
    ],
    ids=str,
)
@pytest.mark.parametrize("row", [ASKED, chat("Q", "A.", images=["a.png"])], ids=["flat", "chat"])
def test_an_unread_key_that_would_change_the_lesson_is_refused_until_it_is_set_aside(row, extra):
    (key,) = map(str.lower, extra)
    word = shlex.split(refusal(row | extra).rpartition(", add ")[2])[0]
    assert word == f"data.ignore_keys=[{key}]"
    parsed = read(row | extra, ignore_keys=compose([word]).config.data.ignore_keys)
    assert (texts(parsed), parsed.unread_keys) == (["[image]Q", "A."], [key])


def test_keys_that_only_describe_a_sample_are_listed():
    extra = {"id": "a.png", "url": "http://127.0.0.1/x.jpg", "original_name": "IMG_1.jpg", "tags": ["A.", "x"]}
    extra |= {"label": True, "score": 0.3, "nsfw_score": 0, "is_train": False, "options": {"temperature": 1}}
    extra |= {"note": "It is like the one in b c.png", "frames": 12}
    parsed = read(ASKED | extra)
    assert (texts(parsed), parsed.unread_keys) == (["[image]Q", "A."], list(extra))


def test_a_verdict_inside_a_message_counts_unless_that_turn_is_not_learnt():
    row = chat("Q", "wrong", "Again", "right")
    row["messages"][1]["correct"] = False
    assert '"correct"' in refusal(row)
    row["messages"][1]["loss"] = False
    assert read(row).unread_keys == ["correct"]


@pytest.mark.parametrize("extra", [{"image_id": 1}, {"scan": "a.pdf"}, {"meta": {"source": "a.png"}}], ids=str)
def test_a_question_is_not_learnt_without_the_picture_that_it_is_about(extra):
    assert "data.image_key" in refusal({"question": "Q", "answer": "A."} | extra)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"question": "Q", "chosen": "Good.", "rejected": "Bad."}, "chosen"),
        ({"question": "Q", "response_j": "Good.", "response_k": "Bad."}, "response_j"),
        (
            chat("Q") | {"chosen": {"from": "gpt", "value": "Good."}, "rejected": {"from": "gpt", "value": "B"}},
            "chosen",
        ),
        ({"prompt": "Q", "chosen": chat("Q", "Good.")["messages"], "rejected": chat("Q", "B")["messages"]}, "chosen"),
    ],
)
def test_preference_data_is_named_with_the_key_that_learns_the_better_answer(row, key):
    assert "is preference data" in (reason := refusal(row)) and reason.endswith(f"data.answer_key={key}")
    assert texts(read(row, answer_key=key)) == ["Q", "Good."]


def test_a_column_of_images_is_found_by_its_values(images):
    a, b = images.values()
    for value in (a, {"bytes": a, "path": "gone.png"}, [a], "a.png", base64.b64encode(a).decode()):
        rows = [{"question": "Q", "answer": "A.", "whatever": value, "image_url": "http://127.0.0.1/a.png"}]
        rows[0] |= {"image_url": None} if value == "a.png" else {}
        assert contents(*read_samples(write_parquet("a.parquet", rows))) == [a]
    row = {"question": "Q", "answer": "A.", "Before": "a.png", "After": "b.png"}
    assert "'data.image_key=[Before,After]'" in refusal(row)
    assert contents(read(row, image_key=["after", "before"])) == [b, a]
    assert read(row, image_key="After").unread_keys == ["before"]
    assert "has nothing in data.image_key" in refusal(row | {"After": ""}, image_key="After")
    assert texts(read({"file_name": "a.mp4", "text": "A."}))[0].startswith("[video]")


def test_numbered_images_go_where_they_are_named(images):
    a, b = images.values()
    row = {"question": "Is <image 3> like <image_1>?", "answer": "A.", "pic1": "a.png", "pic2": None, "pic3": "b.png"}
    assert (texts(parsed := read(row))[0], contents(parsed)) == ("Is [image] like [image]?", [b, a])
    assert (texts(parsed := read(row | {"question": "<image 1>?"}))[0], contents(parsed)) == ("[image][image]?", [b, a])
    assert "<image 2> but has no such image" in refusal(row | {"question": "<image 2>"})


@pytest.mark.parametrize(
    "row",
    [
        *(COLOURS | {"answer": answer} for answer in (1, "1", "B", "b", "(B)", "B. red", "Red")),
        COLOURS | {"label": 1},
        COLOURS | {"options": "['green', 'red', 'blue']", "answer": "B"},
        COLOURS | {"options": ["(A) green", "(B) red", "(C) blue"], "answer": "red"},
        ASKED | {"choices": {"A": "green", "B": "red", "C": "blue"}, "answer": "B"},
        ASKED | {"choices": {"text": ["green", "red", "blue"], "label": ["1", "2", "3"]}, "answer": "2"},
        ASKED | {"A": "green", "B": "red", "C": "blue", "D": "", "answer": "B"},
        ASKED | {"A": "green", "B": "red", "C": "blue", "x": None, "answer": "red"},
        ASKED | {"option_1": "green", "option_2": "red", "option_3": "blue", "answer": 2},
        COLOURS | {"question": LISTED.removeprefix("[image]"), "answer": "B"},
    ],
)
def test_options_follow_the_question_and_the_answer_is_the_letter(row):
    assert (texts(parsed := read(row)), parsed.unread_keys) == ([LISTED, "B"], [])
    assert texts(*read_samples(write_csv("row.csv", [row]))) == [LISTED, "B"]


def test_an_answer_that_may_mean_two_options_asks_for_a_key():
    row = COLOURS | {"options": ["3", "1", "2"], "answer": 2}
    assert "data.choice_answer" in refusal(row | {"answer": 1, "options": ["1", "2"]})
    assert [texts(read(row, choice_answer=how))[1] for how in ("text", "from0", "from1", "keep")] == [*"CCB", "2"]
    assert "from1 for 'blue'" in refusal(COLOURS | {"answer": 3})
    assert "none of the options" in refusal(COLOURS | {"answer": "purple"})
    assert texts(read(ASKED | {"x": "green", "y": "red", "answer": "red"}, options_key=["x", "y"]))[1] == "B"


def test_a_cell_is_never_a_template_or_a_mark():
    row = {"image": "a.png", "Shop Name": "<image>{total}<img>b.png</img>", "total": "<video>", "tip": None}
    prompt = 'At {shop name}{tip}: <image> as {"a": {b}}'
    parsed = read(row, prompt=prompt, answer_key=["Total", "tip"])
    said = 'At <image>{total}<img>b.png</img>: [image] as {"a": {b}}'
    assert texts(parsed) == [said, '{"Total": "<video>", "tip": null}']
    assert "have no column b, so {b} in data.prompt is text" in parsed.sample.notes


def test_the_prompt_takes_the_place_of_a_rows_own_and_that_is_counted():
    for row in (ASKED, chat("Q<image>", "A.", images=["a.png"])):
        parsed = read(row, prompt="New.")
        assert (texts(parsed), parsed.sample.notes) == (["[image]New.", "A."], [parsed.sample.notes[0]])
        assert "in place of their own" in parsed.sample.notes[0]
    assert texts(read(ASKED, prompt="{question} Be brief.")) == ["[image]Q Be brief.", "A."]
    assert "names no image" in refusal({"image": None, "text": "A."}, prompt="What is it?")


def test_a_lost_image_is_an_error_until_marks_are_declared_text():
    for row in (chat("<image> is a tag", "A."), chat("Q", "Use <image>"), chat("See <image 1>", "A.")):
        assert "data.literal_marks=true" in refusal(row)
        assert texts(read(row, literal_marks=True)) == [turn["content"] for turn in row["messages"]]
    assert "but 1 image" in refusal(chat("<image><image>", "A.", images=["a.png"]), literal_marks=True)


def test_lists_and_objects_as_answers():
    boxes = [{"label": "é", "box": [1, 2]}]
    assert texts(read(ASKED | {"answer": boxes}))[1] == json.dumps(boxes, ensure_ascii=False)
    assert texts(read(ASKED | {"answer": {"type": "text", "lines": 2}}))[1] == '{"type": "text", "lines": 2}'
    assert texts(read(ASKED | {"answer": {"role": "chef"}}))[1] == '{"role": "chef"}'
    assert texts(read(ASKED | {"answer": [{"type": "text", "text": "A."}]}))[1] == "A."
    asked = {"image": "a.png", "question": "Q"}
    assert [texts(read(asked | {"answers": each}))[1] for each in ("['x', 'y', 'y']", "[1, 2]")] == ["y", "[1, 2]"]
    assert "is the object" in refusal(asked | {"answers": {"text": ["x"], "answer_start": [3]}})


def test_the_error_for_unknown_columns_shows_them_with_keys_that_work(qwen):
    write_csv("receipts.csv", [{"Datei": "a.png", "Geschäft": "Café", "007": "4,50"}])
    outcome = vlmkit("train", *qwen, "data.train=receipts.csv")
    outcome.refused("receipts.csv:2", "Datei = 'a.png', Geschäft = 'Café', 007 = '4,50'")
    words = [word for word in shlex.split(outcome.err.partition("as in ")[2].partition(" for JSON")[0]) if "=" in word]
    shown = vlmkit("data", "show", *qwen, "data.train=receipts.csv", *words).out
    assert '[[{"Geschäft": "Café", "007": "4,50"}<|im_end|>]]' in shown


def test_column_keys_take_a_name_or_a_list_and_survive_a_runs_config():
    Path("recipe.yaml").write_text("defaults: [demo]\ndata:\n  answer_key: [shop, '007']\n  image_key: photo\n")
    data = make_job(
        "recipe=recipe.yaml", "data.video_key=[Clip (1), 合計]", "data.prompt={a} costs ${b}, {c}"
    ).config.data
    assert (data.answer_key, data.image_key, data.video_key) == (["shop", "007"], "photo", ["Clip (1)", "合計"])
    assert data.prompt == "{a} costs ${b}, {c}"
    vlmkit("data", "prepare", "data.answer_key=[a,[b]]", "--out", "x").refused("a column's name, or a list of them")


@pytest.mark.parametrize(
    ("extra", "phrase"),
    [
        *(({key: False}, "mark its answer as bad") for key in ("isCorrect", "is-good", "success")),
        *(({key: "down"}, "mark its answer as bad") for key in ("vote", "rating")),
        ({"Correct?": "no"}, "mark its answer as bad"),
        ({"rejected": "yes"}, "mark its answer as bad"),
        ({"rejectedResponse": "dog"}, "preference data"),
        ({"answer": "B", "possible_answers": ["cat", "dog"]}, "look like options"),
        ({"answer": "B", "alternatives": [3, 4, 5]}, "look like options"),
        ({"answer": "2", "Answer 1": "cat", "Answer 2": "dog"}, "look like options"),
    ],
)
def test_a_key_is_judged_in_any_spelling(extra, phrase):
    assert phrase in refusal(ASKED | extra)


@pytest.mark.parametrize("span", [{"Video Start": 6, "Video End": 8}, {"Start time": 6}, {"timestamps": [6, 8]}])
def test_a_span_that_is_not_read_is_named_in_any_spelling(span):
    assert "video's span" in refusal({"video": "v.mp4", "question": "Q", "answer": "A."} | span)


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"image": "a.png", "question": "Q", "answers": "['cat' 'cat'\n \"dog's\"]"}, "cat"),
        ({"question": "Largest side?", "a": 3, "b": 4, "c": 5, "answer": "5"}, "5"),
        (ASKED | {"rejected": "no"}, "A."),
        (chat("q", "a") | {"source": "https://127.0.0.1/paper.pdf"}, "a"),
        (
            ASKED | {"answer": [{"type": "text", "text": "Hi", "box": [1]}]},
            '[{"type": "text", "text": "Hi", "box": [1]}]',
        ),
    ],
)
def test_what_only_looks_like_something_else_is_learnt_as_it_is(row, answer):
    assert read(row).sample.turns[-1]["parts"] == [answer]
