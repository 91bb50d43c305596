"""Validation and `vlmkit eval`, on a run that was taught a few answers."""

import json
import os
import shutil
import statistics
from pathlib import Path

import pytest
import yaml

from tests.support.commands import make_job, metrics, rank_console, vlmkit
from tests.support.measuring import fine_tune
from tests.support.ranks import run_ranks
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.job.job import Task
from vlmkit.runs.run import Run
from vlmkit.scoring.sheet import Sheet
from vlmkit.training.evaluation import evaluate

OWN = """
from pathlib import Path

def weight(prompts, completions, references, kilos, **_):
    return [each and each * (given in accepted) for each, given, accepted in zip(kilos, completions, references)]

def fussy(prompts, **_):
    return [1 / (prompt != "J") for prompt in prompts]

def stopping(prompts, **_):
    with open("asked", "a") as asked:
        print(len(prompts), file=asked)
    if len(Path("asked").read_text().split()) == 2:
        raise KeyboardInterrupt
    return [1] * len(prompts)
"""


@pytest.fixture(autouse=True)
def own_scorers(tmp_path):
    (tmp_path / "own.py").write_text(OWN)


@pytest.fixture(scope="module")
def taught(tmp_path_factory, checkpoint):
    """The words of a finished run, its folder and what it printed."""
    folder = tmp_path_factory.mktemp("scored")
    (folder / "own.py").write_text(OWN)
    image = noise_image(folder / "a.png", 64, 64)
    train = [chat("<image>Name?", "ab", images=[image]), chat("J", '{"a":1,"b":2}'), chat("Hi", "x")]
    val = [
        {
            "question": "Name?",
            "image": str(shutil.copy(image, folder / "b.png")),
            "answers": ["c", "c", "ab"],
            "kilos": 3,
        },
        chat("J", '{"a":1,"b":3}'),
        *[chat("Hi", "<think>Why?</think>x") | {"kilos": 1}] * 6,
        chat("Hi", "xy"),
    ]
    words = (
        *fine_tune(checkpoint("qwen3_vl"), write_jsonl(folder / "train.jsonl", train)),
        *(f"data.val={write_jsonl(folder / 'val.jsonl', val)}", f"run.dir={folder / 'run'}", "train.global_batch=1"),
        *("train.steps=50", "optim.lr=2e-3", "optim.schedule=constant", "train.val_every=10", "checkpoint.every=0"),
        *("train.val_at_start=true", "eval.scorers=[exact_match,cer,json_fields,own.fussy]", "eval.max_new_tokens=16"),
        *("checkpoint.best_by=cer", "checkpoint.keep=1", "checkpoint.async_save=false"),
    )
    outcome = vlmkit("train", *words, before=lambda: os.chdir(folder))
    assert outcome.status == 0, outcome.err
    return words, folder / "run", outcome.out


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_run_says_how_it_was_before_and_after_and_keeps_its_best_step(taught):
    _, run, out = taught
    validations = {line["step"]: line for line in metrics(run) if "val_loss" in line}
    assert list(validations) == [0, 10, 20, 30, 40, 50]
    last = validations[50]
    assert (last["val_exact_match"], last["val_json_fields"], last["val_json_fields.b"]) == (7 / 9, 0.5, 0)
    assert last["val_cer"] == pytest.approx((1 / 13 + 1 / 2) / 9) and validations[0]["val_cut"] == 9
    before, after = out.splitlines()[-2:]
    assert (
        before.startswith("Before: cer 100.0%") and after.startswith("After:  cer 6.4%") and "better, by more" in after
    )
    best = min(range(10, 51, 10), key=lambda step: validations[step]["val_cer"])
    assert Run(run).step("best") == best and Run(run).saved_steps() == sorted({best, 50})
    assert "own.fussy, on val.jsonl:2, raised ZeroDivisionError" in out
    assert "9 of 9 validation samples also in the training data" in out and "val.jsonl:5 and 4 more" in out


def test_the_means_follow_from_the_predictions_which_are_the_same_on_two_ranks(taught):
    words, run, _ = taught
    scorers = "eval.scorers=[anls,json_fields,own.weight]"
    result = vlmkit("eval", shutil.copytree(run, "moved"), scorers, "--predictions", "one.jsonl", "--json").json()
    predicted = lines("one.jsonl")
    assert [(each["answer"], each["expected"]) for each in predicted[:3]] == [
        *(("ab", "c"), ('{"a":1,"b":2}', '{"a":1,"b":3}'), ("x", "x"))
    ]
    assert [each["weight"] for each in predicted] == [3, None, *[1] * 6, None]
    for name, within in result["intervals"].items():
        if name != "loss":
            scores = [each[name] for each in predicted if each.get(name) is not None]
            assert (result[name], within["count"]) == (pytest.approx(statistics.fmean(scores)), len(scores))
    assert {"anls", "json_fields", "json_fields_parsed", "json_fields.a", "weight", "loss"} <= set(result["intervals"])
    alone = Sheet.read(Run(Path("moved")).sheet("eval", 50))
    assert alone.estimate("loss").mean == pytest.approx(result["loss"], rel=1e-6)

    for layout in ("launcher.devices=2 train.global_batch=2 data.pack=false", "parallel.cp=2"):
        keys = ("run.dir=moved", "eval.keep_scores=true", "eval.predictions=two.jsonl", *layout.split())
        job = make_job(*words, scorers, *keys, task=Task.EVAL)
        run_ranks(2, lambda job=job: evaluate(job, rank_console(), "test"))
        assert Path("two.jsonl").read_bytes() == Path("one.jsonl").read_bytes()
        assert Sheet.read(job.run.sheet("eval", 50)).values("loss") == pytest.approx(alone.values("loss"), abs=1e-4)


def test_step_0_and_the_base_model_are_judged_as_the_start_was(taught, checkpoint):
    _, run, _ = taught
    keys = (f"data.val={run.parent}/val.jsonl", "eval.scorers=[cer]", "eval.max_new_tokens=2", "--json")
    start = metrics(run)[0]["val_loss"]
    assert vlmkit("eval", shutil.copytree(run, "copy"), "--step", 0, *keys).json()["loss"] == pytest.approx(start)
    shutil.copytree(run, Path("runs", checkpoint("qwen3_vl").name))  # The folder that a command with no recipe takes.
    assert vlmkit("eval", checkpoint("qwen3_vl"), *keys).json()["weights"] == str(checkpoint("qwen3_vl"))


def test_each_listed_answer_counts_and_the_learnt_one_is_no_vote(taught):
    rows = [chat("Hi", "X.") | {"answers": ["x", *"y" * 9]}, chat("Hi", "x") | {"answers": [*"y" * 10]}]
    keys = (f"data.val={write_jsonl(Path('a.jsonl'), rows)}", "eval.scorers=[exact_match,vqa_accuracy]")
    assert vlmkit("eval", shutil.copytree(taught[1], "copy"), *keys, "--predictions", "p.jsonl").status == 0
    scores = [(each["exact_match"], each["vqa_accuracy"]) for each in lines("p.jsonl")]
    assert scores == [(1, pytest.approx(0.3)), (1, 0)]


def test_losses_alone_are_kept_by_their_pixels_and_replace_no_answers(taught):
    run, keys = Run(Path(shutil.copytree(taught[1], "copy"))), []
    losses = ("eval", "copy", "eval.scorers=[]", "checkpoint.best_by=null")
    for seed in (1, 2):
        (folder := Path(str(seed))).mkdir()
        noise_image(folder / "1.png", 64, 64, seed=seed)
        data = write_jsonl(folder / "a.jsonl", [chat("<image>Name?", "ab", images=["1.png"])])
        assert vlmkit(*losses, f"data.val={data}").status == 0
        keys += Sheet.read(run.sheet("eval", 50)).entries
    assert len(set(keys)) == 2
    shutil.copy(run.sheet("val", 50), run.sheet("eval", 50))
    assert vlmkit(*losses).status == 0 and "cer" in Sheet.read(run.sheet("eval", 50)).figures
    assert vlmkit("report", "copy").status == 0
    assert "The scorer fussy failed on 1 of the samples" in Path("copy/report.html").read_text()


def test_a_stopped_evaluation_goes_on_and_a_failing_scorer_is_named(taught):
    run = shutil.copytree(taught[1], "copy")
    config = yaml.safe_load(Path(run, "config.yaml").read_text())  # As if it had trained on a cluster.
    config["launcher"] |= {"kind": "slurm", "nodes": 4, "devices": 8, "accelerator": "cuda", "partition": "gpu"}
    config["data"]["train"] = "/gone.jsonl"
    Path(run, "config.yaml").write_text(yaml.safe_dump(config))
    write_jsonl(Path("more.jsonl"), [chat("Hi", "x")] * 59 + [chat("J", "x")])
    words = ("eval", run, "data.val=more.jsonl", "eval.scorers=[own.stopping,own.fussy]", "--predictions", "p.jsonl")
    assert vlmkit(*words).status == 1 and len(lines("p.jsonl")) == 16
    outcome = vlmkit(*words)
    outcome.refused("own.fussy, on more.jsonl:60, raised ZeroDivisionError", "leaves out 1 sample")
    assert "Going on from 48 answers" in outcome.out and Path("asked").read_text().split() == ["16", "32", "48", "12"]
    assert [each["source"] for each in lines("p.jsonl")] == [f"more.jsonl:{line}" for line in range(1, 61)]


def test_what_cannot_be_judged_is_refused_before_any_work(taught, checkpoint):
    words, run, _ = taught
    data = run.parent / "val.jsonl"
    vlmkit("eval", run, "eval.scorers=[anl]").refused("did you mean anls")
    vlmkit("eval", run, "eval.scorers=[own.lost]").refused("own.lost is no function")
    vlmkit("eval", run, "--step", 7).refused("no checkpoint of step 7")
    vlmkit("eval", run, "--predictions", data).refused("no file of predictions")
    vlmkit("eval", checkpoint("qwen3_vl")).refused("add data.val=FILE")
    vlmkit("train", *words, "checkpoint.best_by=anls").refused("add its scorer")
    assert len(lines(data)) == 9
