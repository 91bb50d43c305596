"""One small dataset, in every format and as people save it, gives one result."""

import base64
import json
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.commands import vlmkit
from tests.support.data import encode_all, energon_dataset, open_data, supervised_text, typed_as
from tests.support.ranks import run_alone
from tests.support.samples import chat, write_jsonl
from vlmkit.data.media.images import load_image
from vlmkit.data.readers.record import as_text

PROMPT = "Describe this image."
ANSWERS = ["Un café, 猫 🙂", "3.50", "42"]
GREYS = [np.random.RandomState(n).choice([0, 51, 153, 255], (70, 100 + 40 * n)).astype(np.uint8) for n in range(3)]


def rows(make):
    return [make(f"{number}.png", answer) for number, answer in enumerate(ANSWERS)]


def marks(image, answer, roles=("user", "assistant")):
    turns = [{"role": roles[0], "content": f"<image>{PROMPT}"}, {"role": roles[1], "content": answer}]
    return {"messages": turns, "images": [image]}


def parts(image_part, answer):
    question = [image_part, {"type": "text", "text": PROMPT}]
    turns = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    return {"messages": turns}


def llava(image, answer):
    turns = [{"from": "human", "value": f"<image>\n{PROMPT}"}, {"from": "gpt", "value": answer, "lang": "fr"}]
    return {"id": image, "image": image, "conversations": turns}


def uri(image):
    return "data:image/png;base64," + base64.b64encode(Path(image).read_bytes()).decode()


def lines(make, name="data.jsonl"):
    return write_jsonl(Path(name), rows(make))


def saved(change=str, encoding="utf-8"):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows(marks))
    Path("data.jsonl").write_bytes(change(text).encode(encoding))
    return "data.jsonl"


def array(make, encoding="utf-8", **options):
    Path("data.json").write_text(json.dumps(rows(make), **options), encoding=encoding)
    return "data.json"


def parquet(make):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(make)), "data.parquet", row_group_size=2)
    return "data.parquet"


def several_files():
    for number, row in enumerate(rows(marks)):
        write_jsonl(Path(f"part [{number}].jsonl"), [row])
    return "part [*].jsonl"


def shards(make, settings):
    return energon_dataset(Path("set"), {"train": rows(lambda i, a: {"png": Path(i).read_bytes()} | make(a))}, settings)


def prepared(path):
    outcome = vlmkit("data", "prepare", f"data.train={path}", "--out", "shards")
    assert outcome.status == 0, outcome.err
    for image in Path().glob("*.png"):
        image.unlink()
    return "shards"


def odd_paths():
    Path("mes photos").mkdir()
    for number in range(3):
        Path(f"{number}.png").rename(unicodedata.normalize("NFD", f"mes photos/été {number}.png"))
    return lines(lambda image, answer: marks(f"mes photos\\été {image}", answer))


def read_only():
    path = lines(marks, "../" + Path.cwd().name + "/data.jsonl")
    Path().chmod(0o555)
    return path


def images_as(write):
    for number, grey in enumerate(GREYS):
        write(grey, f"{number}.png")
    return lines(marks)


def rotated(grey, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(grey)).save(name, exif=exif)


def transparent(grey, name):
    """White is stored as clear black."""
    white = grey == 255
    Image.fromarray(np.dstack([grey * ~white] * 3 + [255 * ~white]).astype(np.uint8)).save(name)


FORMATS = {
    "content parts": (lambda: lines(lambda i, a: parts({"type": "image", "image": i}, a)), "content parts"),
    "data URIs": (lambda: lines(lambda i, a: parts({"type": "image_url", "image_url": {"url": uri(i)}}, a)), "parts"),
    "parts beside images": (lambda: lines(lambda i, a: parts({"type": "image"}, a) | {"images": [i]}), "parts"),
    "absolute, no mark": (lambda: lines(lambda i, a: chat(PROMPT, a, images=[Path(i).absolute()])), "JSONL: messages"),
    "LLaVA, indented": (lambda: array(llava, indent=2), "JSON array: conversations; keys not read: id, lang"),
    "array on one line": (lambda: array(marks, "utf-16"), "JSON array: messages"),
    "question": (lambda: lines(lambda i, a: {"Image": i, "Question": PROMPT, "Answer": a}), "question and answer"),
    "captions": (lambda: lines(lambda i, a: {"file_name": i, "text": a}), "JSONL: captions"),
    "Parquet paths": (
        lambda: parquet(lambda i, a: parts({"type": "image", "image": i}, a) | {"images": None}),
        "Parquet",
    ),
    "Parquet bytes": (
        lambda: parquet(lambda i, a: marks({"bytes": Path(i).read_bytes(), "path": "gone.png"}, a)),
        "Parquet: messages",
    ),
    "several files": (several_files, "3 samples"),
    "VQASample": (
        lambda: shards(
            lambda a: {"json": {"q": PROMPT, "a": ["other", a, a]}},
            typed_as("VQASample", image="jpg,png", context="json[q]", answers="json[a]"),
        ),
        "Energon shards: VQASample",
    ),
    "CaptioningSample": (
        lambda: shards(lambda a: {"txt": a.encode()}, typed_as("CaptioningSample", image="png", caption="txt")),
        "Energon shards: CaptioningSample",
    ),
    "prepared": (lambda: prepared(array(llava)), "Energon shards: messages"),
}
VARIATIONS = {
    "BOM": lambda: saved(encoding="utf-8-sig"),
    "CRLF": lambda: saved(lambda text: text.replace("\n", "\r\n")),
    "blank lines, no last newline": lambda: saved(lambda text: "\n" + text.replace("\n", "\n \n").rstrip()),
    "UTF-16": lambda: saved(encoding="utf-16"),
    "roles": lambda: lines(lambda image, answer: marks(image, answer, ("Human", " GPT"))),
    "numbers": lambda: saved(lambda text: text.replace('"3.50"', "3.50").replace('"42"', "42")),
    "odd paths": odd_paths,
    "read-only folder": read_only,
    "EXIF": lambda: images_as(rotated),
    "greyscale": lambda: images_as(lambda grey, name: Image.fromarray(grey).save(name)),
    "palette": lambda: images_as(lambda grey, name: Image.fromarray(grey).convert("RGB").quantize(4).save(name)),
    "CMYK": lambda: images_as(lambda grey, name: Image.fromarray(grey).convert("CMYK").save(name, "TIFF")),
    "alpha": lambda: images_as(transparent),
    "16 bits": lambda: images_as(lambda grey, name: Image.fromarray(grey.astype(np.uint16) * 257).save(name)),
}


@pytest.fixture(autouse=True)
def clean_images(in_temporary_folder):
    for number, grey in enumerate(GREYS):
        Image.fromarray(grey).convert("RGB").save(f"{number}.png")


@pytest.fixture(scope="module")
def expected(checkpoint):
    """The loss and the supervised tokens, from transformers alone."""
    folder = checkpoint("qwen3_vl")

    def measure():
        model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
        losses = []
        for grey, answer in zip(GREYS, ANSWERS, strict=True):
            turns, image = parts({"type": "image"}, answer)["messages"], Image.fromarray(grey).convert("RGB")
            prompt = processor.apply_chat_template(turns[:1], add_generation_prompt=True)
            start = len(processor(text=[prompt], images=[image])["input_ids"][0])
            inputs = processor(text=[prompt + answer + "<|im_end|>"], images=[image], return_tensors="pt")
            logits = model(**inputs).logits[0, start - 1 : -1]
            losses.append(F.cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none"))
        return torch.cat(losses).mean().item(), len(torch.cat(losses))

    return run_alone(measure)


def assert_evaluates_as_expected(words, path, expected):
    before = sorted(Path().rglob("*"))
    outcome = vlmkit("eval", *words, f"data.val={path}", "--json")
    result = outcome.json()
    assert (result["samples"], result["supervised_tokens"]) == (3, expected[1])
    assert result["loss"] == pytest.approx(expected[0], rel=1e-5)
    assert sorted(Path().rglob("*")) == before
    return outcome.err


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_loss_of_transformers_and_is_named(qwen, expected, name):
    write, said = FORMATS[name]
    assert said in assert_evaluates_as_expected(qwen, write(), expected)


@pytest.mark.parametrize("name", VARIATIONS)
def test_a_file_as_people_save_it_gives_the_clean_loss(qwen, expected, name):
    assert_evaluates_as_expected(qwen, VARIATIONS[name](), expected)


def test_a_phone_jpeg_is_measured_and_shown_upright(qwen):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(GREYS[2]).save(f"turned{orientation}.jpg", exif=exif)
    stored = np.asarray(Image.open("turned1.jpg"))
    flipped = stored[::-1, ::-1]
    uprights = [stored, stored[:, ::-1], flipped, stored[::-1], stored.T, stored.T[:, ::-1], flipped.T, stored.T[::-1]]
    samples = []
    for orientation, upright in enumerate(uprights, start=1):
        Image.fromarray(upright).save(f"upright{orientation}.png")
        samples += [marks(f"turned{orientation}.jpg", "a"), marks(f"upright{orientation}.png", "a")]
    _, encoded = encode_all(*qwen, f"data.train={write_jsonl(Path('data.jsonl'), samples)}")
    for turned, upright in zip(encoded[::2], encoded[1::2], strict=True):
        assert torch.equal(turned.images[0].pixels, upright.images[0].pixels)
        assert np.array_equal(turned.positions, upright.positions)


def test_other_row_shapes_supervise_their_answers(qwen):
    samples = [
        {"instruction": "Add", "input": "1 + 1", "output": "two"},
        {"texts": [{"user": "a", "assistant": "b"}, {"user": "c", "assistant": "d"}], "images": ["0.png"]},
        {"conversations": {"from": ["human", "gpt"], "value": ["q", "columns"]}},
        {"messages": json.dumps(chat("q", "as text")["messages"])},
        {"prompt": chat("q", "old", "r")["messages"], "completion": [{"role": "assistant", "content": "new"}]},
        {"problem": "q", "solution": "long", "image": ""},
    ]
    path = write_jsonl(Path("data.jsonl"), samples)
    encoder, encoded = encode_all(*qwen, f"data.train={path}")
    answers = [supervised_text(encoder, sample).split("<|im_end|>")[:-1] for sample in encoded]
    assert answers == [["two"], ["b", "d"], ["columns"], ["as text"], ["new"], ["long"]]
    assert "Add\n1 + 1" in encoder.processor.decode(encoded[0].tokens)


def test_a_named_key_wins_and_is_never_replaced_by_a_usual_one(qwen):
    path = write_jsonl(Path("data.jsonl"), [{"question": "q", "answer": "short", "rationale": "long"}])
    encoder, (encoded,) = encode_all(*qwen, f"data.train={path}", "data.answer_key=Rationale")
    assert supervised_text(encoder, encoded) == "long<|im_end|>"
    (problem,) = open_data(*qwen, f"data.train={path}", "data.answer_key=rationle")[1].problems()
    assert "correct data.answer_key" in problem.reason


def test_rows_that_would_teach_something_else_are_refused(qwen):
    rows = {
        "no answer": {"question": "How many?", "caption": "Two cats."},
        "is a list": {"question": "Which?", "answer": ["red", "blue"]},
        "there is no image": {"question": "What?", "answer": "A cat.", "picture": "cat.jpg"},
    }
    path = write_jsonl(Path("data.jsonl"), list(rows.values()))
    for said, problem in zip(rows, open_data(*qwen, f"data.train={path}")[1].problems(), strict=True):
        assert said in problem.reason


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).save("a.png", exif=exif)
    with Image.open("a.png") as opened:
        assert np.array_equal(load_image("a.png"), ImageOps.exif_transpose(opened))


def test_doubles_in_a_column_keep_their_digits():
    assert [as_text(value) for value in (1234567.125, 2.0**40, 0.1)] == ["1234567.125", "1099511627776", "0.1"]


def test_floats_in_a_column_take_their_shortest_spelling(qwen):
    answers = pyarrow.array([3, 0.1], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"question": ["q", "r"], "answer": answers}), "data.parquet")
    encoder, encoded = encode_all(*qwen, "data.train=data.parquet")
    assert [supervised_text(encoder, sample) for sample in encoded] == ["3<|im_end|>", "0.1<|im_end|>"]


def test_entries_of_a_long_array_keep_their_lines(qwen):
    samples = [chat("q" * (number % 97), "]},{\\" * 9 + '"') | {"score": -1.5e-3} for number in range(1200)]
    samples[700] = chat("unanswered")
    text = json.dumps(samples, indent=1)
    Path("data.json").write_text(text)
    _, corpus = open_data(*qwen, "data.train=data.json")
    (problem,) = corpus.problems()
    assert len(corpus.lengths) == 1199
    assert problem.line == text[: text.index("unanswered")].count("\n") + 1 - 4
    assert problem.reason.startswith("entry 701: has no assistant turn")
