"""Samples in the shapes that people have give the tokens, labels and pixels of their clean form."""

import base64
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from tests.support.commands import vlmkit
from tests.support.containers import write_csv
from tests.support.data import (
    assert_same_encoding,
    conversations,
    encode_all,
    energon_dataset,
    open_data,
    read_samples,
    supervised_text,
    texts,
    typed_as,
)
from tests.support.samples import chat, noise_image, write_jsonl, write_video
from vlmkit.base.errors import InputError
from vlmkit.data.conversation import SampleError
from vlmkit.data.media.images import image_bytes, load_image, upright_size
from vlmkit.data.media.video import load_frames

GREY = np.random.RandomState(0).randint(0, 256, (40, 64)).astype(np.uint8)
ASKED = {"question": "Q", "answer": "A."}
TOOLS = [{"name": "zoom"}]
CAPTIONED = "[image]Describe this image."


@pytest.fixture(autouse=True)
def image(in_temporary_folder):
    return noise_image(Path("a.png"), 64, 96).read_bytes()


def sharegpt(*said, **others):
    turns = [{"from": role, "value": text} for role, text in zip(said[::2], said[1::2], strict=True)]
    return {"conversations": turns} | others


def test_each_shape_of_row_is_encoded_as_its_clean_form_also_from_shards(qwen, image):
    Path("frames").mkdir()
    frames = [str(noise_image(f"frames/f{number}.png", 64, 64, number)) for number in (1, 2, 10, 11)]
    Image.fromarray(GREY).save("grey.png")
    Image.fromarray(GREY / np.float32(255)).save("float.tif")
    Image.new("RGB", (1000, 3), "red").save("strip.png")
    (padded := Image.new("RGB", (1000, 5), "white")).paste("red", (0, 0, 1000, 3))
    padded.save("padded.png")
    encoded, plain = base64.b64encode(image).decode(), chat("<image>Q", "A.", images=["a.png"])
    as_text = [json.dumps({"type": "image", "image": "a.png"}), json.dumps({"type": "text", "text": "Q"})]
    two = chat("<image>Q", "A.", "R", "B.", images=["a.png"])
    boxed = {"question": "Q", "answer": "<bbox>", "objects": {"bbox": [[0, 0, 500, 3]]}}
    pairs = [
        (chat([{"type": "image", "base64": encoded}, "Q"], "A."), plain),
        (chat([{"type": "image", "source": {"type": "base64", "media_type": "x", "data": encoded}}, "Q"], "A."), plain),
        (chat(as_text, "A."), plain),
        (chat("See <img>a.png</img>, <img></img>", "A."), chat("See <image>, <img></img>", "A.", images=["a.png"])),
        ({"query": "R", "response": "B.", "history": [["<image>Q", "A."]], "images": ["a.png"]}, two),
        ({"conversation": [{"human": "Q", "assistant": "A."}, {"input": "R", "output": "B."}], "img": "a.png"}, two),
        (ASKED | {"video": "frames"}, ASKED | {"videos": [frames]}),
        (ASKED | {"image": "float.tif"}, ASKED | {"image": "grey.png"}),
        (boxed | {"image": "strip.png"}, boxed | {"image": "padded.png"}),
        (chat("<image>Q", "![](<image>)", images=["a.png"]), ASKED | {"answer": "![](<image>)", "image": "a.png"}),
        ({"question": "Q", "answer": {"é": [1.5, None]}}, chat("Q", '{"é": [1.5, null]}')),
    ]
    for name, rows in zip(("odd", "clean"), zip(*pairs, strict=True), strict=True):
        write_jsonl(Path(f"{name}.jsonl"), rows)
    _, clean = encode_all(*qwen, "data.train=clean.jsonl")
    assert_same_encoding(encode_all(*qwen, "data.train=odd.jsonl")[1], clean)
    notes = open_data(*qwen, "data.train=odd.jsonl")[1].members[0].index.notes
    assert notes["have a long strip, padded with white for the processor"] == 1
    assert vlmkit("data", "prepare", "data.train=odd.jsonl", "--out", "shards").status == 0
    assert_same_encoding(encode_all(*qwen, "data.train=shards")[1], clean)


def test_shards_of_a_table_serve_the_recipe_that_made_them(qwen):
    write_csv("table.csv", [{"photo": "a.png", "shop": "<image> & <video>", "total": "4,50"}])
    keys = ["data.prompt=At {shop}?", "data.answer_key=[total]", "data.image_key=photo"]
    assert vlmkit("data", "prepare", "data.train=table.csv", *keys, "--out", "shards").status == 0
    encoder, direct = encode_all(*qwen, "data.train=table.csv", *keys)
    assert supervised_text(encoder, direct[0]) == '{"total": "4,50"}<|im_end|>'
    for words in (keys, []):
        assert_same_encoding(encode_all(*qwen, "data.train=shards", *words)[1], direct)


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ('<think>\nSmall.\n</think>\n\n{"name": "zoom", "arguments": {"by": 2}}', ""),
        ('<think>Small.</think>Zooming.<tool_call>{"name": "zoom", "arguments": {"by": 2}}</tool_call>', "Zooming."),
    ],
)
def test_reasoning_and_text_before_a_call_are_one_turn(said, text):
    clean = chat("Q", text) | {"tools": TOOLS}
    clean["messages"][1] |= {"reasoning_content": "Small.", "tool_calls": [{"name": "zoom", "arguments": {"by": 2}}]}
    rows = [sharegpt("human", "Q", "function_call", said, tools=TOOLS), clean]
    rows.append(sharegpt("human", "Q", "function_call", f"{said} and then"))
    ours, expected, trailing = read_samples(write_jsonl(Path("calls.jsonl"), rows))
    assert ours.sample.turns == expected.sample.turns and trailing.line == 3


def test_a_videos_span_rate_and_size_are_its_own_also_from_shards(qwen):
    write_video("long.mp4", 100, 256, 256)
    write_video("uneven.mp4", 6, stamps=[0, 100, 1000, 1100, 1900, 3000])

    def part(**settings):
        return chat([{"type": "video", "video": "long.mp4", **settings}, "Q"], "A.")

    rows = [
        ASKED | {"video": "long.mp4", "video_start": 6, "video_end": "0:08"},
        part(video_start=6.0, video_end=8.0),
        part(fps=0.5, max_pixels=64 * 64),
        ASKED | {"video": "uneven.mp4", "video_start": 1, "video_end": 2},
    ]
    write_jsonl(Path("data.jsonl"), rows)
    row, in_part, slow, uneven = (
        each.videos[0] for each in conversations(open_data(*qwen, "data.train=data.jsonl")[1])
    )
    assert row["clip"] == in_part["clip"] and row["clip"]["seconds"] == pytest.approx([6, 6.7, 7.3, 8])
    assert [frame[:, :100].mean() for frame in load_frames(row)] == pytest.approx([130, 144, 156, 170], abs=1.9)
    assert slow["clip"]["seconds"] == pytest.approx([0, 2.5, 5, 7.4, 9.9])
    assert uneven["clip"]["seconds"][0] == pytest.approx(1) and uneven["clip"]["seconds"][-1] == pytest.approx(1.9)
    _, direct = encode_all(*qwen, "data.train=data.jsonl")
    assert [still.features for still in direct[2].images] == [4] * 3
    assert vlmkit("data", "prepare", "data.train=data.jsonl", "--out", "shards").status == 0
    assert_same_encoding(encode_all(*qwen, "data.train=shards")[1], direct)

    bad = [part(video_start=20), part(video_start=3, video_end=2), ASKED | {"video": "long.mp4", "start": 2}]
    problems = open_data(*qwen, f"data.train={write_jsonl(Path('bad.jsonl'), bad)}")[1].problems()
    for problem, said in zip(problems, ["no frame from 20", "ends before", '"video_start"'], strict=True):
        assert said in problem.reason


def test_a_phones_heic_is_read_upright_or_the_extra_is_named(monkeypatch):
    picture = Image.new("RGB", (96, 64), "white")
    picture.paste("black", (0, 0, 48, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.info["exif"] = exif.tobytes()
    pillow_heif.register_heif_opener()
    picture.save("phone.heic", quality=-1, chroma=444, enc_params={"x265:pools": "none"})
    assert upright_size("phone.heic") == (96, 64)
    assert np.array_equal(np.asarray(load_image("phone.heic")) > 127, np.rot90(np.asarray(picture), -1) > 127)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"pip install 'vlmkit\[heic\]'"):
        load_image("phone.heic")


@pytest.mark.parametrize(
    "values", [GREY / np.float32(255), GREY.astype(np.float32), *(GREY * np.int32(n) for n in (1, 257, 8421504))]
)
def test_wide_numbers_span_black_to_white_in_a_file_and_in_a_pillow_image(values):
    Image.fromarray(values).save("wide.tif")
    for media in ("wide.tif", image_bytes(Image.fromarray(values))):
        assert np.array_equal(np.asarray(load_image(media))[..., 0], GREY)


@pytest.mark.parametrize(
    "values", [GREY / np.float32(20), GREY - np.int32(100), GREY * np.int32(4000), GREY * np.float32("nan")]
)
def test_numbers_of_no_known_range_make_a_bad_sample_before_training(values):
    Image.fromarray(values).save("wide.tif")
    with pytest.raises(SampleError, match="white is not known"):
        upright_size("wide.tif")


CRUDE = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
CHATML = {"__module__": "must.not.be.imported", "__class__": "ChatMLWebdataset"}
CHATML["field_map"] = {"imgs": "png", "videos": "mp4", "conversation": "json"}
SHARDS = [
    (
        typed_as(
            "MultiChoiceVQASample", image="png", context="json[q]", choices="json[c]", correct_choice_idx="json[i]"
        ),
        {"png": 0, "json": {"q": "Q", "c": ["1", "0"], "i": 1}},
        ["[image]Q\nA. 1\nB. 0", "B"],
    ),
    (
        typed_as("InterleavedSample", sequence="json"),
        {"0.png": 0, "1.png": 0, "json": ["Look:", "0.png", "One.", "<image>", "1.png", "Two."]},
        ["Look:[image]", "One.\n<image>", CAPTIONED, "Two."],
    ),
    (
        typed_as("SimilarityInterleavedSample", images="json[i]", texts="json[t]", similarity_matrix="json[s]"),
        {"0.png": 0, "1.png": 0, "json": {"i": ["0.png", "1.png"], "t": ["x", "y"], "s": [[0, 1], [1, 0]]}},
        [CAPTIONED, "x", CAPTIONED, "y"],
    ),
    (
        typed_as("OCRSample", image="png", text="txt"),
        {"png": 0, "txt": b"007"},
        ["[image]Read the text in this image.", "007"],
    ),
    (
        typed_as("VidQASample", video="mp4", context="json[0]", answers="json[1]"),
        {"mp4": 0, "json": ["Q", '["x", "y"]']},
        ["[video]Q", '["x", "y"]'],
    ),
    (CHATML, {"png": 0, "json": chat([{"type": "image"}, "Q"], "A.")["messages"]}, ["[image]Q", "A."]),
    (CRUDE, {"mp4": 0, "json": ASKED}, ["[video]Q", "A."]),
    (CRUDE, {"png": 0, "json": sharegpt("human", "Q\n<image>", "gpt", "A.")["conversations"]}, ["Q[image]", "A."]),
    (typed_as("InterleavedSample", sequence="json"), {"png": 0, "json": ["Words."]}, "nothing to learn"),
    (CHATML, {"jpgs": 0, "json": chat("Q", "A.")["messages"]}, "is a pickle"),
    (
        typed_as("CaptioningSample", image="png", caption="json[c]"),
        {"png": 0, "json": {"c": "A.", "ok": False}},
        '"ok"',
    ),
    (typed_as("CaptioningSample", image="png", caption="txt"), {"png": 0, "txt": b"A.", "mp4": 0}, '"mp4"'),
]


def test_energons_sample_types_are_read_through_their_field_map(image):
    for settings, parts, expected in SHARDS:
        sample = {name: image if content == 0 else content for name, content in parts.items()}
        (read,) = read_samples(energon_dataset(Path("set"), {"train": [sample]}, settings))
        if isinstance(expected, str):
            assert expected in read.reason
        else:
            assert (texts(read), read.unread_keys) == (expected, [])
        shutil.rmtree("set")
