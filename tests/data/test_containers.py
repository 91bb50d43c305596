"""Each container gives the samples that were written into it, or says why it cannot."""

import datetime
import gzip
import json
import random
import resource
import struct
import tarfile
import time
import zipfile
from pathlib import Path

import openpyxl
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.commands import step_metrics, vlmkit
from tests.support.containers import (
    CONTAINERS,
    cells,
    gzipped,
    save_to_disk,
    write_arrow,
    write_csv,
    write_excel,
    write_parquet,
    write_tar,
)
from tests.support.data import contents, encode_all, open_data, read_samples, supervised_text, texts
from tests.support.ranks import run_alone
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.base.errors import InputError
from vlmkit.config.schema import DataConfig
from vlmkit.data.corpus import split_sources
from vlmkit.data.paths import MAX_CELL_CHARACTERS, MAX_ROW_CHARACTERS, MAX_SAMPLE_BYTES
from vlmkit.data.readers.record import BrokenFile

PIECES = [
    "cat",
    "é",
    "猫",
    "🙂",
    '"',
    "'",
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\\",
    "{x}",
    "007",
    "4,50",
    "NA",
    "null",
    " ",
    "=1",
]
CAPTIONED = "[image]Describe this image."


@pytest.fixture(autouse=True)
def images(in_temporary_folder):
    return {name: noise_image(Path(name), 32, 40, seed).read_bytes() for seed, name in enumerate(["a.png", "b.png"])}


def random_text(rng):
    return "".join(["x", *rng.choices(PIECES, k=rng.randrange(8)), "y"])


def random_chats(seed, count=12):
    rng, chats = random.Random(seed), []
    for _ in range(count):
        images = rng.choices(["a.png", "b.png"], k=rng.randrange(3))
        said = [random_text(rng) for _ in range(2 * rng.randint(1, 3))]
        chats.append(chat(said[0] + "<image>" * len(images), *said[1:], images=images))
    return chats


def put(**files):
    """Write files, with __ for a slash and _ for a dot in their names. None is an image."""
    for name, content in files.items():
        path = Path(name.replace("__", "/").replace("_", "."))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path("a.png").read_bytes() if content is None else content.encode())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("container", CONTAINERS)
def test_random_chats_come_back_from_each_container(container, seed, images):
    chats = random_chats(seed)
    for parsed, written in zip(read_samples(CONTAINERS[container](chats)), chats, strict=True):
        assert texts(parsed) == [turn["content"].replace("<image>", "[image]") for turn in written["messages"]]
        assert contents(parsed) == [images[name] for name in written["images"]]
        assert parsed.unread_keys == []


@pytest.mark.parametrize("seed", range(10))
def test_random_cells_come_back_from_each_table(seed):
    rng = random.Random(seed)
    rows = [{"Foto": "a.png", "Frage": random_text(rng), "Antwort": random_text(rng)} for _ in range(rng.randint(1, 9))]
    paths = [write_csv(f"{place}.csv", rows, separator) for place, separator in enumerate(",;\t|")]
    for path in [*paths, write_excel("a.xlsx", Data=cells(rows))]:
        read = read_samples(path, prompt="{frage}", answer_key="Antwort")
        assert list(map(texts, read)) == [[f"[image]{row['Frage']}", row["Antwort"]] for row in rows]


@pytest.mark.exhaustive
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_run_resumes_exactly_from_each_container_with_its_index_gone(container, qwen, monkeypatch):
    path = CONTAINERS[container](random_chats(0))
    words = ["train", *qwen, f"data.train={path}", "data.pack=false", "train.global_batch=3", "train.steps=4"]
    words += ["optim.schedule=constant", "optim.warmup=0", "checkpoint.async_save=false"]
    for run, more, cache in (("whole", [], "one"), ("parts", ["train.steps=2"], "one"), ("parts", [], "two")):
        monkeypatch.setenv("VLMKIT_CACHE", str(Path(cache).absolute()))
        outcome = vlmkit(*words, *more, f"run.dir={run}")
        assert outcome.status == 0, outcome.err
    whole, parts = ([(step["loss"], step["tokens"]) for step in step_metrics(run)] for run in ("whole", "parts"))
    assert parts == whole and len(set(whole)) == 4 and "checkpoints/step_2" in outcome.out


TABLE = 'File Name;Shop;Total\na.png;Café Uno;4,50\nb.png;"Bread; ""Milk""\nand eggs";007\n'
RECEIPTS = [
    ["[image]Read it.", '{"Shop": "Café Uno", "total": "4,50"}'],
    ["[image]Read it.", r'{"Shop": "Bread; \"Milk\"\nand eggs", "total": "007"}'],
]


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        "\ufeffReceipts, March\n\n" + TABLE + ";;\n",
        "sep=;\nExported by;Someone;today\n;Bought;\n" + TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("4,50\n", "4,50\n  \n;;\nFile Name;Shop;Total\n"),
        TABLE.replace(";Shop;Total", "; SHOP ; Total;").replace("4,50", " 4,50 ;").replace("007", '="007";'),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_cells_as_typed(saved):
    Path("receipts.CSV").write_bytes(saved.encode())
    read = read_samples("receipts.CSV", prompt="Read it.", answer_key=["Shop", "total"])
    assert list(map(texts, read)) == RECEIPTS and [each.unread_keys for each in read] == [[], []]


@pytest.mark.parametrize(
    ("content", "line", "said", "stops"),
    [
        (b"image,text\na.png,A cat, asleep\n", 2, "is 3 cells, and the header has 2", False),
        (b'image,text\n\na.png,"two\nlines"\nb.png\n', 5, "is 1 cell", False),
        (b'image,text\na.png,"Stop" it says\n', 2, "after a cell's closing quote", False),
        (b"image,question,answer\na.png,,yes\n", 2, "no question", False),
        (b'image,text\na.png,"open\nb.png,lost\n', 2, "opens a quote", True),
        (b"image,text\na.png,caf\xe9\n", 2, "CSV UTF-8", True),
        (b"a.png,A cat\nb.png,A dog\n", 1, "add a first row that names the columns", True),
        (b"image,text,Text\na.png,one,two\n", 1, "two columns named", True),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", 1, "save it as .xlsx", True),
        (b"\x80\x04\x95", 1, "is a pickle", True),
        (gzip.compress(b"image,text\na.png,A cat\n", mtime=0)[:-9], 1, "cut short", True),
    ],
)
def test_a_table_that_is_unclear_names_its_line(content, line, said, stops):
    Path("table.csv").write_bytes(content)
    problem = read_samples("table.csv")[-1]
    assert (problem.line, isinstance(problem, BrokenFile)) == (line, stops) and said in problem.reason


@pytest.mark.parametrize("row", [";Sum;11,50", "Total;;11,50"])
def test_a_total_below_a_table_is_not_learnt(row):
    Path("receipts.csv").write_text(TABLE + row)
    total = read_samples("receipts.csv", prompt="At {shop}?", answer_key="total")[-1]
    assert total.line == 5 and "names no image in File Name" in total.reason


def test_a_workbooks_cells_are_read_as_they_were_typed():
    typed = [
        (7, "000", "007"),
        (4.5, '#,##0.00 "€"', "4.50"),
        (3.14159, "0.00", "3.14159"),
        (0.1 + 0.2, "General", "0.3"),
        (-0.125, "0.0%", "-12.5%"),
        (4006381333931, "0.00E+00", "4006381333931"),
        (datetime.datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        ("two_x000D_\nlines", "@", "two\nlines"),
        (True, "General", "TRUE"),
    ]
    rows = [[], [None, "Title"], [None, "image", "text"], *([None, "a.png", value] for value, _, _ in typed)]
    rows += [[None, "a.png", "=1+1"], [None, "a.png", "#N/A"], [None, "a.png", "fine", "#N/A"]]
    book = openpyxl.load_workbook(write_excel("book.xlsx", Notes=[["Read me"]], Data=rows))
    for number, (_, number_format, _) in enumerate(typed, 4):
        book["Data"].cell(number, 3).number_format = number_format
    book.save("book.xlsx")
    *read, formula, error, remarked = read_samples("book.xlsx")
    assert [texts(each)[1] for each in read] == [text for _, _, text in typed]
    assert formula.line == 13 and "C13 has no saved value" in formula.reason and "C14 holds the error" in error.reason
    assert remarked.unread_keys == ["column 4"] and "sheets not read: Notes" in remarked.sample.notes[0]


def test_of_two_sheets_of_samples_the_user_picks_one():
    write_excel("book.xlsx", **{name: [["image", "text"], ["a.png", name]] for name in ("March", "April")})
    assert "set data.subset to March or April" in read_samples("book.xlsx")[0].reason
    assert [texts(each)[1] for each in read_samples("book.xlsx", subset="April")] == ["April"]


def test_pictures_inside_a_workbook_are_not_lost_in_silence():
    book = openpyxl.load_workbook(write_excel("book.xlsx", Data=[["question", "answer"], ["Which?", "This."]]))
    book.active.add_image(openpyxl.drawing.image.Image("a.png"), "C2")
    book.save("book.xlsx")
    assert "holds pictures, which are not read" in read_samples("book.xlsx")[0].reason


def test_json_and_class_columns_give_what_they_stand_for():
    parts = pyarrow.array(['{"type": "image", "image": "a.png"}', '{"type": "text", "text": "Q"}'], pyarrow.json_())
    answer = pyarrow.array(['{"total": 4.50, "tip": null}'], pyarrow.json_())
    table = pyarrow.table({"question": pyarrow.ListArray.from_arrays([0, 2], parts), "answer": answer})
    pyarrow.parquet.write_table(table, "json.parquet")
    assert texts(*read_samples("json.parquet")) == ["[image]Q", '{"total": 4.50, "tip": null}']

    rows = [{"img": "a.png", "label": number} for number in (1, -1)]
    write_parquet("classes.parquet", rows, {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}})
    named, unlabelled = read_samples("classes.parquet")
    assert texts(named) == [CAPTIONED, "dog"] and (unlabelled.line, "no answer" in unlabelled.reason) == (2, True)


def test_an_arrow_file_whose_offsets_point_nowhere_is_named():
    content = Path(write_arrow("a.arrow", [{"question": "q", "answer": "a" * 77}] * 3)).read_bytes()
    offset = struct.pack("<ii", 77, 154)
    assert content.count(offset) == 1
    Path("a.arrow").write_bytes(content.replace(offset, struct.pack("<ii", 77, 2**30)))
    assert "cannot be read as Arrow" in read_samples("a.arrow")[0].reason


def test_images_with_a_text_beside_each():
    put(set__10_png=None, set__10_txt="Ten.\r\n", set__2_JPG=None, set__2_JPG_txt="Two.", set__3_png=None)
    put(set__4_png=None, set__4_txt="0 0.5 0.5 0.2 0.2\n", set__lost_txt="x", set___DS="x")
    for path in ("set", "set/*G"):
        assert texts(read_samples(path)[0]) == [CAPTIONED, "Two."]
    _, bare, boxes, ten = read_samples("set")
    assert texts(ten)[1] == "Ten." and "YOLO" in boxes.reason
    assert bare.file.endswith("3.png") and "a .txt of the same name" in bare.reason
    assert "files not read: lost.txt" in split_sources(DataConfig(train="set"), "train")[0].container()


def test_subfolders_are_classes_and_splits_even_if_a_class_is_called_train():
    put(set__train__bus__1_png=None, set__train__train__1_png=None, set__valid__bus__2_png=None)
    Path("set/train/bus/up").symlink_to(Path("set/train").absolute())
    expected = [["[image]Which?", "bus"], ["[image]Which?", "train"]]
    for path in ("set", "set/train"):
        assert list(map(texts, read_samples(path, prompt="Which?"))) == expected
    assert [texts(each)[1] for each in read_samples("set", split="val")] == ["bus"]


def test_a_folders_splits_go_by_the_names_of_its_files():
    put(set__notes_jsonl="{}", set__run__manifest_json="{}", set__run__config_yaml="")
    for name in ("train-1", "train-2", "dev", "my_test"):
        write_jsonl(Path(f"set/{name}.jsonl"), [chat("q", name)])

    def names(split, /, **keys):
        return [file.stem for each in split_sources(DataConfig(**keys), split) for file in each.files()]

    assert (names("train", train="set"), names("val", train="set")) == (["train-1", "train-2"], ["dev"])
    assert names("val", train="set", val_split="test") == ["my_test"]
    assert split_sources(DataConfig(train="set"), "train")[0].container() == "JSONL (files not read: notes.jsonl)"
    with pytest.raises(InputError, match=r"no extra split.*validation, test or train"):
        names("train", train="set", split="extra")
    write_csv("set/train.csv", [chat("q", "a")])
    with pytest.raises(InputError, match="several kinds of data"):
        names("train", train="set")


def test_a_saved_dictionary_of_splits_and_numbered_shards():
    for split in ("train", "hard"):
        save_to_disk(f"saved/{split}", [chat("q", split)])
    Path("saved/dataset_dict.json").write_text("{}")
    assert [texts(each)[1] for each in read_samples("saved", split="hard")] == ["hard"]
    for number in (8, 9, 10):
        write_tar(f"s-{number:02}.tar", [("0.json", chat("q", str(number)))])
    assert [texts(each)[1] for each in read_samples("s-{09..10}.tar")] == ["9", "10"]


def test_coco_gives_each_caption_and_each_images_boxes(qwen):
    listed = [{"id": number, "file_name": "a.png", "width": 400, "height": 320} for number in (1, 2)]
    captions = [
        {"image_id": 2, "caption": "Two."},
        {"image_id": 2, "caption": "Also."},
        {"image_id": 3, "caption": "?"},
    ]
    Path("captions.json").write_text(json.dumps({"annotations": captions, "images": listed}, indent=1))
    first, second, stray, bare = read_samples("captions.json")
    assert (texts(first), texts(second)[1]) == ([CAPTIONED, "Two."], "Also.")
    assert (stray.line, stray.reason[:8]) == (11, "entry 3:") and "no answer" in bare.reason

    boxes = [{"image_id": 1, "category_id": 7, "bbox": [40, 80, 360, 80], "iscrowd": crowd} for crowd in (0, 1, 0)]
    content = {"images": listed, "annotations": boxes, "categories": [{"id": 7, "name": "café <image>"}]}
    Path("boxes.json").write_text(json.dumps(content))
    encoder, encoded = encode_all(*qwen, "data.train=boxes.json")
    found, nothing = (json.loads(supervised_text(encoder, each).removesuffix("<|im_end|>")) for each in encoded)
    assert (found, nothing) == ([{"bbox_2d": [100, 250, 1000, 500], "label": "café <image>"}] * 2, [])
    assert any("crowd" in note for note in open_data(*qwen, "data.train=boxes.json")[1].members[0].index.notes)


def test_a_tar_is_read_by_its_parts_and_no_name_leads_outside_it(images):
    image, asked = images["a.png"], {"question": "q", "answer": "a"}
    files = [
        ("0.jpg", image),
        ("._0.jpg", b"fork"),
        ("0.txt", b"Cap.\n"),
        ("0.json", {"url": "http://127.0.0.1/0.jpg"}),
    ]
    files += [("d/1.png", image), ("d/1.json", asked | {"image": "1.png"})]
    files += [("2.json", asked | {"image": str(Path("a.png").absolute())}), ("3.json", asked | {"image": "a.png"})]
    files += [("../4.json", asked), ("/5.json", asked), ("6.json", asked)]
    with tarfile.open(write_tar("shard.tar", files), "a") as tar:
        link = tarfile.TarInfo("6.png")
        link.type, link.linkname = tarfile.SYMTYPE, "a.png"
        tar.addfile(link)
    for path in ("shard.tar", gzipped("shard.tar")):
        captioned, named, *outside = read_samples(path)
        assert (texts(captioned), captioned.unread_keys) == ([CAPTIONED, "Cap."], ["url"])
        assert contents(captioned) == contents(named) == [image]
        assert [problem.line for problem in outside] == [3, 4, 5, 6, 7]
        assert all("no part of its sample" in problem.reason for problem in outside[:2])
        assert all("no plain file inside" in problem.reason for problem in outside[2:])


@pytest.mark.parametrize("damage", ["in a header", "in a file", "between files", "apart"])
def test_a_damaged_tar_is_never_taken_for_a_shorter_one(damage):
    names = ["0.json", "1.json", "0.txt" if damage == "apart" else "2.json"]
    content = Path(write_tar("shard.tar", [(name, chat("q", "a")) for name in names])).read_bytes()
    changed = {"in a header": content[:2048] + b"x" * 512 + content[2560:], "in a file": content[:2600]}
    Path("shard.tar").write_bytes((changed | {"between files": content[:2048]}).get(damage, content))
    assert isinstance(read_samples("shard.tar")[-1], BrokenFile)


def _blank_lines():
    with pyarrow.CompressedOutputStream("vast.jsonl.zst", "zstd") as stream:
        for _ in range(600):
            stream.write(b"\n" * 2**20)
    return "vast.jsonl.zst"


def _workbook():
    with zipfile.ZipFile(write_excel("vast.xlsx", Data=[["a"]]), "a") as archive:
        archive.writestr("xl/more.xml", "")
        archive.getinfo("xl/more.xml").file_size = 2**31
    return "vast.xlsx"


def _tar():
    member = tarfile.TarInfo("0.png")
    member.size = MAX_SAMPLE_BYTES + 512
    with Path("vast.tar").open("wb") as stream:
        stream.write(member.tobuf())
        stream.truncate(member.size + 3 * 512)
    return "vast.tar"


def _table(row):
    Path("vast.csv").write_text(f"image,text\n{row}\n")
    return "vast.csv"


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (_blank_lines, "limit of 512 MiB and 200 times"),
        (_workbook, "limit of 512 MiB and 200 times"),
        (_tar, "limit of 1,073,741,824 bytes"),
        (lambda: _table("a.png," + "x" * (MAX_CELL_CHARACTERS + 1)), "cell longer than the limit of 16,777,216"),
        (lambda: _table("x" * (MAX_ROW_CHARACTERS + 1)), "row longer than the limit of 33,554,432"),
        (lambda: _table('"",' * 10**7), "or 1,048,576 separators"),
    ],
)
def test_input_past_a_limit_is_refused_within_400_mib_and_10_seconds(write, said):
    path = write()

    def read():
        room = psutil.Process().memory_info().data + 400 * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
        return read_samples(path)[0].reason, time.process_time()

    reason, seconds = run_alone(read)
    assert said in reason and seconds < 10
