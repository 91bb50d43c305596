"""`vlmkit generate`, and the answers of validation, on a run that was taught a few answers."""

import base64
import io
import json
import os
import shutil

import pytest
import yaml
from PIL import Image

import vlmkit as api
from tests.support.commands import make_job, metrics, rank_console, train_on_ranks, vlmkit
from tests.support.measuring import fine_tune
from tests.support.ranks import run_alone, run_ranks
from tests.support.runs import lines_of
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.inference.options import Options
from vlmkit.job.job import Task
from vlmkit.resolve import loading
from vlmkit.training.evaluation import evaluate

WIDE = "é猫🙂"  # Two, three and four tokens.


@pytest.fixture(scope="module")
def taught(tmp_path_factory, checkpoint):
    """The words of a finished run of 40 steps, and its folder. The last two validation samples are not as taught."""
    folder = tmp_path_factory.mktemp("taught")
    a, b = (noise_image(folder / f"{name}.png", 64, 64, seed) for seed, name in enumerate("ab"))
    train = [
        chat("<image>Name?", "ab", images=[a]),
        chat("<image>Name?", WIDE, images=[b]),
        chat("Hi", "x", "More", "yz"),
    ]
    val = [*train, chat("Hi", "x", "More", " yz\n"), chat("Hi", "x", "More", "y"), chat("Hi", "xy")]
    words = (
        *fine_tune(checkpoint("qwen3_vl_moe"), write_jsonl(folder / "train.jsonl", train)),
        *(f"data.val={write_jsonl(folder / 'val.jsonl', val)}", f"run.dir={folder / 'run'}", "eval.generate=true"),
        *("train.global_batch=1", "train.steps=40", "optim.lr=1e-3", "optim.schedule=constant"),
        *("checkpoint.async_save=false", "checkpoint.every=39"),
    )
    train_on_ranks(*words)
    return words, folder / "run"


def test_stdout_is_the_answer_alone(taught):
    _, run = taught
    outcome = vlmkit("generate", run, "--image", run.parent / "b.png", "--prompt", "Name?", "--step", "best")
    assert (outcome.status, outcome.out, outcome.err) == (0, WIDE + "\n", "")


def test_a_cut_answer_is_said_to_be(taught):
    _, run = taught
    options = ("--max-new-tokens", 5, "--dtype", "bf16", "--step", 39)
    outcome = vlmkit("generate", run, "--image", run.parent / "b.png", "--prompt", "Name?", *options)
    assert (outcome.status, outcome.out) == (0, WIDE[:2] + "\n") and "cut at 5 tokens" in outcome.err


def test_streaming_gives_each_character_once_it_is_whole(taught):
    _, run = taught

    def pieces():
        model, seen = api.load_model(run), []
        list(
            model.answers([model.given({"prompt": "Name?", "image": run.parent / "b.png"}, "")], Options(), seen.append)
        )
        return seen

    assert run_alone(pieces) == ["", "é", "", "", "猫", "", "", "", "🙂", ""]


def test_a_file_gets_one_line_for_each_sample_in_order_and_bad_ones_are_named(taught):
    _, run = taught
    samples = [
        {"question": "Name?", "image": "a.png"},
        chat("<image>Name?", "other", images=["b.png"]),
        {"prompt": "Name?", "image": "missing.png"},
        {
            "conversations": [
                {"from": "human", "value": "Hi"},
                {"from": "gpt", "value": "x"},
                {"from": "human", "value": "More"},
            ]
        },
        {"messages": [{"role": "assistant", "content": "Hi"}]},
        {"promt": "Hi"},
        {"prompt": "Hi " * 4000},
    ]
    path = write_jsonl(run.parent / "asked.jsonl", samples)
    path.write_text(path.read_text() + "\n{oops\n")
    outcome = vlmkit("generate", run, "--input", path, "--batch-size", 3)
    lines = [json.loads(line) for line in outcome.out.splitlines()]
    assert [line["source"] for line in lines] == [f"{path}:{number}" for number in (1, 2, 3, 4, 5, 6, 7, 9)]
    assert [line.get("answer") for line in lines] == ["ab", WIDE, None, "yz", None, None, None, None]
    assert lines[1]["expected"] == "other" and "expected" not in lines[0] and lines[0]["cut"] is False
    faults = (
        ":3: there is no image",
        ":5: has nothing to answer",
        ":6: the keys ['promt']",
        ":7: is too long",
        ":9: not JSON",
    )
    outcome.refused(*faults, "5 of 8")


def test_a_table_from_a_pipe_is_answered_with_its_ids_and_a_folder_and_a_pillow_image_are_too(taught):
    _, run = taught

    def pipe_in():
        reading, writing = os.pipe()
        os.write(writing, b"ID;photo\n007;a.png\n8;missing.png\n9;b.png\n")
        os.close(writing)
        os.dup2(reading, 0)
        os.chdir(run.parent)

    outcome = vlmkit("generate", run, "--input", "-", "data.prompt=Name?", "--batch-size", 2, before=pipe_in)
    lines = [(line["id"], line["source"], line.get("answer")) for line in map(json.loads, outcome.out.splitlines())]
    assert lines == [("007", "-:2", "ab"), ("8", "-:3", None), ("9", "-:4", WIDE)] and '"id"' not in outcome.err

    outcome = vlmkit("generate", run, "--input", run.parent / "*.png", "data.prompt=Name?")
    assert [json.loads(line)["answer"] for line in outcome.out.splitlines()] == ["ab", WIDE]

    def from_python():
        image = Image.open(run.parent / "b.png")
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "Name?"}]
        prompts = [{"prompt": "Name?", "image": image}, {"messages": [{"role": "user", "content": parts}]}]
        return [answer.text for answer in api.load_model(run, "data.prompt=Another.").generate(prompts)]

    assert run_alone(from_python) == [WIDE, WIDE]


def test_a_question_under_an_unusual_key_is_pointed_out_and_can_be_named(taught):
    _, run = taught
    path = write_jsonl(run.parent / "llava.jsonl", [{"image": "a.png", "text": "Name?", "hint": "x"}] * 2)
    notes = vlmkit("generate", run, "--input", path, "--max-new-tokens", 1).err
    assert notes.count("name it with data.question_key") == notes.count('the key "hint" is not read') == 1
    answers = vlmkit("generate", run, "--input", path, "data.question_key=text").out.splitlines()
    assert [json.loads(line)["answer"] for line in answers] == ["ab", "ab"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "add --prompt"),
        ("--prompt q --image nothing.png", "there is no file"),
        ("--prompt q --input nothing.jsonl", "both given"),
        ("--prompt q --step 7", "use 39, 40 or best"),
        ("--prompt q --dtype fp16", "bf16 or fp32"),
        ("--prompt q --top-p 0", "top_p"),
        ("--prompt q --temperature nan", "temperature"),
        ("--prompt q --max-new-tokens 0", "at least 1"),
        ("--prompt q parallel.tp=2", "parallel.tp has no effect"),
    ],
)
def test_bad_usage_is_refused(words, phrase, taught):
    vlmkit("generate", taught[1], *words.split()).refused(phrase)


def test_a_model_that_is_not_there_is_refused(taught):
    vlmkit("generate", "runs/absent", "--prompt", "q").refused("runs/absent is not a folder here")
    vlmkit("generate", taught[1] / "checkpoints/step_40", "--prompt", "q").refused("give a run folder")


def test_a_model_that_cannot_fit_is_refused(taught, checkpoint, monkeypatch):
    size = (checkpoint("qwen3_vl_moe") / "model.safetensors").stat().st_size
    monkeypatch.setattr(loading, "host_memory", lambda: size * 0.8)
    vlmkit("generate", taught[1], "--prompt", "q").refused("GiB for its weights in fp32", "--dtype bf16")


def test_another_machines_run_answers_and_nothing_in_its_config_is_started(taught, tmp_path):
    run = shutil.copytree(taught[1], tmp_path / "copy")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["loggers"] = {"own": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "logged"}}
    config["launcher"] |= {"kind": "slurm", "nodes": 4, "devices": 8, "accelerator": "cuda"}
    config["parallel"]["tp"], config["data"]["train"], config["run"]["dir"] = 2, "/gone.jsonl", "/gone"
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    outcome = vlmkit("generate", run, "--prompt", "Hi")
    assert (outcome.status, outcome.out) == (0, "x\n") and list(tmp_path.iterdir()) == [run]

    next(run.glob("checkpoints/step_40/*.distcp")).write_bytes(b"")
    vlmkit("generate", run, "--prompt", "Hi").refused("step_40 is damaged", "another step")


@pytest.mark.exhaustive
def test_a_lora_run_answers_with_its_adapters(taught, tmp_path):
    words, run = taught
    data = write_jsonl(tmp_path / "new.jsonl", [chat("Hi", "q")])
    lora = ("peft=lora", f"model.pretrained={run}", f"data.train={data}", "data.val=null", "run.dir=lora")
    train_on_ranks(*words, *lora, "train.steps=8", "optim.lr=1e-2")
    assert vlmkit("generate", "lora", "--prompt", "Hi").out == "q\n"


def test_exact_match_compares_the_text_of_the_last_answer(taught):
    assert metrics(taught[1])[-1]["val_exact_match"] == 4 / 6


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.ep=2 train.global_batch=4 data.pack=false data.seq_length=64 data.workers=2",
        pytest.param("parallel.ep=4 parallel.pp=2 parallel.vpp=2 train.global_batch=8", marks=pytest.mark.exhaustive),
    ],
)
def test_ranks_share_the_answering(layout, taught):
    job = make_job(*taught[0], *layout.split(), task=Task.EVAL)
    results = run_ranks(job.layout.world, lambda: evaluate(job, rank_console(), "test"))
    assert {(result["samples"], result["exact_match"]) for result in results} == {(6, 4 / 6)}


def test_validation_keeps_sample_answers_for_the_report(taught):
    _, run = taught
    written = json.loads((run / "samples.json").read_text())
    assert written["step"] == 40 and [each["answer"] for each in written["samples"]] == ["ab", WIDE, *["yz"] * 3, "x"]
    first, _, third, *_ = written["samples"]
    (thumbnail,) = first.pop("images")
    assert first == {"source": f"{run.parent}/val.jsonl:1", "prompt": "<image>Name?", "expected": "ab", "answer": "ab"}
    assert third["prompt"] == "user: Hi\nassistant: x\nuser: More" and third["images"] == []
    picture = Image.open(io.BytesIO(base64.b64decode(thumbnail.removeprefix("data:image/jpeg;base64,"))))
    assert (picture.format, picture.size) == ("JPEG", (64, 64))


@pytest.mark.exhaustive
def test_answering_on_several_ranks_changes_no_number_of_training(taught, tmp_path):
    words = (*taught[0], "parallel.ep=2", "train.global_batch=2", "train.steps=2", "train.val_every=1")
    train_on_ranks(*words, "run.dir=with", "eval.samples=3", "eval.sample_tokens=2")
    train_on_ranks(*words, "run.dir=without", "eval.samples=0", "eval.generate=false")
    losses = [[(line["loss"], line["grad_norm"]) for line in lines_of(name)] for name in ("with", "without")]
    assert losses[0] == losses[1] and not (tmp_path / "without/samples.json").exists()
    samples = json.loads((tmp_path / "with/samples.json").read_text())["samples"]
    assert [each["source"].rpartition(":")[2] for each in samples] == ["1", "3", "6"]
