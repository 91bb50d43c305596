"""What cannot be trained on is named by file and line, and never dropped in silence."""

import json
import math
import os
import struct
import zlib
from pathlib import Path

import pytest

from tests.support.commands import step_metrics, train_on_ranks, vlmkit
from tests.support.data import conversations, model_words, open_data
from tests.support.samples import chat, noise_image, write_jsonl, write_video
from vlmkit.base.errors import InputError
from vlmkit.data.readers.containers import json_files
from vlmkit.data.readers.record import TableHints


def user_says(content, **others):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "a"} | others]}


BAD = [
    (chat("<image><image>q", "a", images=["a.png"]), "2 <image> placeholders but 1 image"),
    (chat("<image>q", "a"), "1 <image> placeholder but 0 images"),
    (chat("<image>q", "a", images=["a.png", "a.png"]), "but 2 images"),
    (chat("<video>q", "a"), "1 <video> placeholder but 0 videos"),
    (chat("q", "<image>", images=["a.png"]), "move it to a user turn"),
    (chat("q"), "nothing is supervised"),
    (chat("q", " \n"), "nothing is supervised"),
    (user_says("q", loss=False), "nothing is supervised"),
    (user_says("q", weight=0.5), "it is a switch"),
    (user_says("q", loss_scale=2), '"loss_scale" is not supported'),
    (user_says([{"type": "audio", "audio": "a.wav"}]), "the type 'audio'"),
    (user_says("q", tool_calls=[{"name": "f", "arguments": "{"}]), '"arguments" must hold JSON'),
    (user_says("q", tool_calls=[{"name": "f"}]), "does not render a tool call"),
    (chat("q", "a") | {"tools": [{"name": "f"}]}, 'does not render "tools"'),
    (chat("q" * 600, "a"), "more than data.seq_length=512"),
    (chat("q" * 1_000_000, "a"), "too much text"),
    (chat("q", True), "True is not text"),
    (chat("q", float("nan")), "nan is not text"),
    (chat("q", "\ud83d"), "half of a Unicode character"),
    (chat("q", "a", images=["missing.png"]), "there is no image"),
    (chat("q", "a", images=["cut.jpg"]), "cut.jpg cannot be read"),
    (chat("q", "a", images=["text.png"]), "text.png cannot be read as JPEG"),
    (chat("q", "a", images=["vast.png"]), "limit of 160,000,000 pixels"),
    (chat("q", "a", images=["endless.png"]), "too long to be padded"),
    (chat("q", "a", images=["pipe.png"]), "is not a file"),
    (chat("q", "a", images=["a\0.png"]), "cannot be opened"),
    (chat("q", "a", images=["http://127.0.0.1/a.png"]), "is a URL, and training fetches nothing"),
    (chat("q", "a", images=["C:\\photos\\a.png"]), "Windows drive"),
    (chat("q", "a", images=["data:image/png;base64,A"]), "not a whole base64 data URI"),
    (chat("q", "a") | {"video": "text.png.mp4"}, "text.png.mp4 cannot be read"),
    (chat("q", "a") | {"video": "list.mp4"}, "list.mp4 cannot be read"),
    (chat("q", "a") | {"video": ["a.png", "thin.png"]}, "one size"),
    (chat("q", "a") | {"video": ["a.png"], "fps": 0}, '"fps" is 0'),
    (chat("q", "<bbox>", images=["a.png"]) | {"objects": {"bbox": [[0, 0, 90, 9]]}}, "outside its image"),
    (chat("q", "<bbox>", images=["a.png"]) | {"objects": {"bbox": [[30, 30, 9, 9]]}}, "give corners"),
    (chat("q", "<bbox>", images=["a.png"]) | {"objects": {"bbox": []}}, "1 <bbox> marks"),
    (chat("q", "<bbox>", images=["a.png"] * 2) | {"objects": {"bbox": [[1, 1]]}}, '"image_id"'),
    ({"messages": [{"role": "narrator", "content": "q"}]}, "the role 'narrator'"),
    ({"question": "q", "answer": "a", "solution": "b"}, "choose one with data.answer_key"),
    ({"question": "q", "image": "a.png"}, "no answer"),
    ({"text": "plain"}, "names no image"),
    ({"foo": 1}, "match no format"),
    ("words", "is not a JSON object"),
]


def png_header(path, side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))


def damaged_inside(path):
    """Its header and ending are sound, so only decoding finds the fault."""
    content = Path(noise_image(path, 64, 64)).read_bytes()
    Path(path).write_bytes(content[:100] + bytes(len(content) - 130) + content[-30:])
    return path


def test_check_lists_each_problem_by_file_and_line(qwen):
    noise_image("a.png", 40, 40), noise_image("thin.png", 2, 900), png_header("vast.png", 13_000), os.mkfifo("pipe.png")
    noise_image("endless.png", 1, 200_000)
    Path("cut.jpg").write_bytes(Path(noise_image("cut.jpg", 64, 64)).read_bytes()[:900])
    Path("text.png").write_text("not a picture"), Path("text.png.mp4").write_text("not a video")
    Path("list.mp4").write_text(f"ffconcat version 1.0\nfile {write_video('real.mp4', 4)}\n")
    samples = [chat("q", "a"), *(sample for sample, _ in BAD), chat("q", "a", images=[damaged_inside("inside.png")])]
    path = write_jsonl(Path("data.jsonl").absolute(), samples)
    with path.open("ab") as stream:
        stream.write(b'\n{"messages": [\n{"question": "caf\xe9", "answer": "a"}\n' + b"[" * 100_000)
    reasons = [reason for _, reason in BAD] + ["inside.png cannot be read", None, "not JSON", "UTF-8", "too deeply"]

    outcome = vlmkit("data", "check", *qwen, f"data.train={path}", "--json")
    assert outcome.status == 1, outcome.err
    result = json.loads(outcome.out)
    wanted = {line: reason for line, reason in enumerate(reasons, start=2) if reason}
    assert [(problem["file"], problem["line"]) for problem in result["problems"]] == [(str(path), n) for n in wanted]
    for problem in result["problems"]:
        assert wanted[problem["line"]] in problem["reason"]
    assert result["samples"] == len(wanted) + 1
    assert "data.jsonl:2: has 2 <image>" in outcome.err and "\0" not in outcome.err


def test_a_family_without_video_refuses_one(checkpoint):
    path = write_jsonl(Path("data.jsonl"), [chat("<video>q", "a") | {"video": write_video("a.mp4", 4)}])
    outcome = vlmkit("train", *model_words(checkpoint("llama4")), f"data.train={path}")
    outcome.refused("data.jsonl:1: has a video", "Llama 4")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "holds no samples"),
        (b'[\n{"question": "q", "answer": "a"},\n{"question": "q" "answer"}]', "data.json:3: not JSON"),
        (b'[{"question": "q", "answer": "a"},', "cut short"),
        (b'[{"question": "q", "answer": "a"}]\n[]', "data.json:2: text follows"),
        (b"PAR1 and no more", "cannot be read as Parquet"),
        (b"\x1f\x8b\x08", "unpack it"),
        ('{"question": "q"}'.encode("utf-16")[:-1], "save it as UTF-8"),
    ],
)
def test_a_broken_file_stops_a_run_even_when_bad_samples_are_skipped(qwen, content, said):
    Path("data.json").write_bytes(content)
    encoder, corpus = open_data(*qwen, "data.train=data.json", "data.on_error=skip", "data.max_skipped=1")
    with pytest.raises(InputError, match=said):
        corpus.check(encoder.data)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["data.train=https://127.0.0.1/a.jsonl"], "fetches nothing"),
        (["data.train=.", "data.split=test"], "no test split"),
        (["data.train=b*.jsonl"], "there is no file"),
        (["data.blend={a.jsonl:0}"], "a number above 0"),
        (["data.blend={a.jsonl:1}", "data.train=a.jsonl"], "both set"),
        (["data.val=a.jsonl", "data.val_fraction=0.1"], "both set"),
        (["data.val_fraction=10"], "a share below 1"),
        (["data.train=a.jsonl", "data.val_fraction=0.1"], "leaves nothing to train on"),
        (["data.video_max_frames=5000"], "at most 4096"),
    ],
)
def test_bad_data_keys_are_refused(qwen, words, said):
    write_jsonl(Path("a.jsonl"), [chat("q", "a")])
    vlmkit("data", "check", *qwen, *words).refused(said)


def test_a_line_past_the_limit_is_refused_and_the_next_is_read(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_CHARACTERS", 100_000)
    samples = [chat("q" * 300_000, "a"), chat("q", "a")]
    problem, record = json_files.read_lines(write_jsonl(Path("data.jsonl"), samples), TableHints())
    assert (problem.line, record.line) == (1, 2) and "longer than the limit" in problem.reason
    Path("data.json").write_text(json.dumps(samples))
    (problem,) = json_files.read_array(Path("data.json"), TableHints())
    assert "longer than the limit" in problem.reason


def test_a_cut_that_would_fall_in_an_image_drops_whole_turns_and_is_counted(qwen):
    sample = chat("<image>q", "first", "<image>r", "second", images=[noise_image("a.png", 128, 128)] * 2)
    path = write_jsonl(Path("data.jsonl"), [sample])
    encoder, corpus = open_data(*qwen, f"data.train={path}", "data.seq_length=48")
    encoded = encoder.encode_sample(conversations(corpus)[0])
    assert encoder.processor.decode(encoded.tokens).endswith("first<|im_end|>\n")
    assert (encoded.tokens == encoder.feature_id).sum() == sum(image.features for image in encoded.images) == 16
    assert (
        "1 of them lost trailing turns"
        in vlmkit("data", "check", *qwen, f"data.train={path}", "data.seq_length=48").out
    )


def test_mending_an_image_or_editing_the_file_indexes_again(qwen):
    path = write_jsonl(Path("data.jsonl"), [chat("q", "a"), chat("q", "a", images=["late.png"])])
    _, running = open_data(*qwen, f"data.train={path}")
    assert running.bad_samples == 1
    noise_image("late.png", 40, 40)
    _, corpus = open_data(*qwen, f"data.train={path}")
    assert corpus.bad_samples == 0
    assert len(running.members[0].index.lengths()) == 1  # A job that is reading it sees no change.
    built = (corpus.members[0].index.folder / "lengths.bin").stat().st_mtime_ns
    assert (
        open_data(*qwen, f"data.train={path}")[1].members[0].index.folder / "lengths.bin"
    ).stat().st_mtime_ns == built
    path.write_text(path.read_text().replace('"a"', '"b"'))  # Of the same size.
    assert conversations(open_data(*qwen, f"data.train={path}")[1])[0].turns[1]["parts"] == ["b"]


def test_on_error_decides_about_a_truncated_jpeg(qwen):
    Path("cut.jpg").write_bytes(Path(noise_image("cut.jpg", 64, 64)).read_bytes()[:900])
    path = write_jsonl(Path("data.jsonl"), [chat("q", "a")] * 4 + [chat("q", "a", images=["cut.jpg"])])
    words = ["train", *qwen, f"data.train={path}", "run.dir=run"]
    vlmkit(*words).refused("data.jsonl:5", "cut.jpg", "data.on_error=skip")
    vlmkit(*words, "data.on_error=skip", "data.max_skipped=0.1").refused("20.0% of the samples", "max_skipped=0.1")
    outcome = vlmkit(*words, "data.on_error=skip")
    assert outcome.status == 0 and "1 bad samples skipped" in outcome.out and "cut.jpg" in outcome.out
    assert [line["samples"] for line in step_metrics("run")] == [4]


def test_samples_that_fail_in_training_are_counted_on_all_ranks_and_stop_the_run_past_the_share(qwen):
    bad = chat("q", "a", images=[damaged_inside("inside.png")])
    path = write_jsonl(Path("data.jsonl"), [bad, bad, *[chat("q", "a")] * 5, bad])
    words = [*qwen, f"data.train={path}", "data.pack=false", "data.shuffle=false", "train.global_batch=2"]
    vlmkit("train", *words, "run.dir=fails").refused("data.jsonl:1", "inside.png")

    words += ["data.on_error=skip", "launcher.devices=2"]
    steps = train_on_ranks(*words, "data.max_skipped=0.4", "run.dir=goes_on")
    assert [(step["samples"], step.get("skipped_samples", 0)) for step in steps] == [(0, 2), (2, 0), (2, 0), (1, 1)]
    assert all(math.isfinite(step["loss"]) for step in steps)
    with pytest.raises(pytest.fail.Exception, match=r"37\.5% of the samples are bad"):
        train_on_ranks(*words, "run.dir=stops")
    assert len(step_metrics("stops")) == 3
