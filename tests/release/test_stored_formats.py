"""What a release wrote still opens, and gives what that release gave. tools/pin-release made the files."""

from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig

from tests.release.observations import GENERATE, export_settings, figures, generated_tokens, tensor_sums
from tests.support.commands import train_on_ranks, vlmkit

RUNS = ("dense", "moe", "lora")
MOVED_DATA = ("data.train=chats/chats.jsonl", "data.val=chats/chats.jsonl")


def succeed(*words):
    outcome = vlmkit(*words)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.out


def assert_figures(run, expected):
    assert figures(run) == [pytest.approx(line, rel=1e-5) for line in expected]


def assert_resumes(name, results, train):
    """A run that began again would reach the same losses, but would not keep the timings of its first steps."""
    metrics = Path(f"runs/{name}/metrics.jsonl")
    earlier = metrics.read_text()
    train()
    assert metrics.read_text().startswith(earlier)
    assert_figures(f"runs/{name}", results["figures"][name])


@pytest.fixture
def base_in_its_new_place():
    path = Path("runs/lora/config.yaml")
    config = yaml.safe_load(path.read_text())
    config["model"]["pretrained"] = str(Path("base").absolute())
    path.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("name", ["dense", "lora"])
def test_the_same_command_resumes(name, results):
    assert_resumes(name, results, lambda: succeed("train", f"recipe=./{name}.yaml"))


def test_experts_resume_under_their_own_layout(results):
    words = ("recipe=runs/moe/config.yaml", "run.dir=runs/moe", *MOVED_DATA)
    assert_resumes("moe", results, lambda: train_on_ranks(*words))
    assert yaml.safe_load(Path("runs/moe/config.yaml").read_text())["parallel"]["ep"] == 2


def test_experts_resume_on_one_rank(results):
    words = ("recipe=runs/moe/config.yaml", "run.dir=runs/moe", *MOVED_DATA, "parallel=single", "launcher.devices=1")
    assert_resumes("moe", results, lambda: succeed("train", *words))


@pytest.mark.usefixtures("base_in_its_new_place")
@pytest.mark.parametrize("words", ["runs/dense", "runs/moe", "runs/lora", "runs/lora --adapter"])
def test_an_export_has_the_same_tensors_and_settings(words, results):
    succeed("export", *words.split(), "out")
    expected, settings = results["exports"][words], export_settings("out")
    assert tensor_sums("out") == pytest.approx(expected["sums"], rel=1e-6, abs=1e-6)
    if "--adapter" not in words:  # The rotary is spelt for version 4 too, and must mean what it did.
        config = AutoConfig.from_pretrained("out")
        for section in ("text_config", "vision_config"):
            rotary = getattr(getattr(config, section), "rope_parameters", None) or {}
            settings |= {f"{section}.rope_parameters.{name}": value for name, value in rotary.items()}
    assert {key: settings[key] for key in expected["settings"]} == expected["settings"]


@pytest.mark.usefixtures("base_in_its_new_place")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_generates_the_same_tokens(name, results):
    out = succeed("generate", f"runs/{name}", *GENERATE, "launcher.accelerator=cpu")
    assert generated_tokens(out) == results["tokens"][name]


@pytest.mark.parametrize("name", RUNS)
def test_a_launch_record_gives_the_same_status_and_log(name, results):
    expected, status = results["status"][name], vlmkit("jobs", "status", f"runs/{name}", "--json").json()
    log = Path(expected["log"]).absolute()
    assert {key: status[key] for key in expected} == expected | {"log": str(log)}
    assert succeed("jobs", "logs", f"runs/{name}") == log.read_text()


def test_prepared_shards_train_to_the_same_losses(results):
    succeed("train", "recipe=./dense.yaml", "data.train=shards", "data.val=shards", "run.dir=runs/shards")
    assert_figures("runs/shards", results["figures"]["shards"])


@pytest.mark.parametrize("name", RUNS)
def test_a_report_shows_the_last_loss(name, results):
    outcome = vlmkit("report", f"runs/{name}", "--out", "page.html")
    assert (outcome.status, outcome.err) == (0, "")
    assert f"{results['status'][name]['loss']:.4g}" in Path("page.html").read_text()
