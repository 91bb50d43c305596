"""A family from outside the product gets every command. `examples/siglip_qwen3` is one, made of existing parts."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from tests.support.commands import make_job, rank_console, step_metrics, train_on_ranks, vlmkit
from tests.support.exports import export, json_in, tensors_in, their_loss, tiny
from tests.support.ranks import run_ranks
from vlmkit import InputError, register_family
from vlmkit.job.job import Task
from vlmkit.models import family
from vlmkit.models.prompts.formats import LLAMA4
from vlmkit.models.qwen3_vl.config import Qwen3VLArchitecture
from vlmkit.verification.run import verify

EXAMPLE = Path(__file__).parents[2] / "examples/siglip_qwen3"
RECIPE = f"recipe={EXAMPLE / 'recipe.yaml'}"
SPLIT = ("parallel.tp=2", "parallel.pp=2")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """As pip would leave the example, with the entry point of its own pyproject.toml."""
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {target}\n" for group in points for name, target in points[group].items()]
    (record := tmp_path / "site/example-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: example\nVersion: 1\n")
    (record / "entry_points.txt").write_text("".join(lines))
    shutil.copy(EXAMPLE / "siglip_qwen3.py", record.parent)
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setattr(family, "_FAMILIES", dict(family._FAMILIES))


def short(chats, folder, *more):
    keys = ("train.steps=2", "train.global_batch=2", "data.seq_length=256", "optim.warmup=0", "eval.generate=false")
    return (RECIPE, f"data.train={chats}", f"run.dir={folder}", *keys, *more)


def as_idefics3(folder):
    """transformers' Idefics3 builds whatever decoder its text_config names, so it is an oracle for the example."""
    config = json_in(folder, "config.json") | {"model_type": "idefics3"}
    config["text_config"]["model_type"] = "qwen3"
    copy = shutil.copytree(folder, Path(f"{folder}-idefics3"))
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def test_the_example_takes_under_150_lines():
    assert 50 < sum(len(file.read_text().splitlines()) for file in EXAMPLE.iterdir() if file.is_file()) < 150


def test_the_example_plans_trains_generates_and_exports_what_transformers_computes(chats):
    assert vlmkit("train", *short(chats, "run")).status == 0
    printed = export("run", "out")
    assert "not compared, as transformers' model has no support for model_type siglip_qwen3" in printed
    plan = vlmkit("plan", RECIPE, "--json").json()
    assert plan["fits"] and plan["parameters"] == sum(tensor.numel() for tensor in tensors_in("out").values())

    ours = vlmkit("eval", "recipe=run/config.yaml", f"data.val={chats}", "--json").json()["loss"]
    assert ours == pytest.approx(their_loss(as_idefics3("out"), chats), rel=1e-5)
    question = ("--image", chats.parent / "0_0.png", "--prompt", "What?", "--max-new-tokens", 4)
    of_run, of_export = (vlmkit("generate", source, *question) for source in ("run", "out"))
    assert (of_run.status, of_export.status) == (0, 0) and of_run.out == of_export.out != ""


def test_the_example_trains_lora_under_tensor_and_pipeline_parallelism_as_on_one_rank(chats):
    alone, split = (train_on_ranks(*short(chats, name, "peft=lora", *more)) for name, more in (("a", ()), ("b", SPLIT)))
    for figure in ("loss", "grad_norm"):
        assert [step[figure] for step in split] == pytest.approx([step[figure] for step in alone], rel=1e-4)
    assert len(split) == 2 and split[0]["grad_norm"] > 0
    assert "LoRA merged" in export("b", "out")
    vlmkit("export", "b", "adapter", "--adapter").refused("no support for model_type siglip_qwen3", "drop --adapter")


def test_the_example_verifies_its_layout_and_says_that_transformers_is_left_out(capfd):
    job = make_job(RECIPE, *SPLIT, task=Task.VERIFY)
    result = run_ranks(job.layout.world, lambda: verify(job, rank_console(), "test"))[0]
    assert [row["passed"] for row in result["comparisons"]] == [True, True]
    assert "no support for model_type siglip_qwen3" in " ".join(capfd.readouterr().out.split())


def test_a_subclass_of_a_shipped_family_exports_and_its_export_trains_on(chats):
    register_family(type("Mine", (Qwen3VLArchitecture,), {"model_types": ("my_vl",), "__module__": __name__}))
    train_on_ranks(*tiny("demo", chats, "model.overrides.model_type=my_vl"))
    assert "only vlmkit runs this export" in " ".join(export("run", "out").split())
    config = json_in("out", "config.json")
    assert config["model_type"] == "my_vl" and "architectures" not in config
    train_on_ranks(*tiny("demo", chats, "model.pretrained=out", "run.dir=again", "optim.lr=1e-30"))
    export("again", "same")
    torch.testing.assert_close(tensors_in("same"), tensors_in("out"), atol=1e-20, rtol=0)
    assert step_metrics("again")[0]["loss"] < step_metrics("run")[0]["loss"]


def test_a_prompt_format_for_another_tower_is_refused():
    mixed = {"model_types": ("mixed",), "title": "Mixed", "prompt_format": LLAMA4, "__module__": __name__}
    register_family(type("Mixed", (Qwen3VLArchitecture,), mixed))
    with pytest.raises(InputError, match="prompt format of Mixed cuts images for a Llama4Tower"):
        make_job("recipe=demo", "model.overrides.model_type=mixed")
