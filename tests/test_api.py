"""The public Python API, and loggers from a recipe."""

import csv
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import vlmkit
from tests.support.commands import make_job, metrics
from tests.support.commands import vlmkit as command
from tests.support.ranks import run_alone, run_ranks
from tests.support.runs import lines_of, saved_steps, saved_tensors, short_run, write_samples
from vlmkit.models.qwen3_vl.config import Qwen3VLArchitecture
from vlmkit.training.trainer import recipe_loggers

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text()
TWO_RANKS = ("launcher.devices=2", "train.micro_batch=2")
CSV = "lightning.pytorch.loggers.CSVLogger"


@pytest.fixture
def data(tmp_path):
    return write_samples(tmp_path / "data", count=6)


def test_the_page_lists_exactly_the_exported_names():
    listed = re.findall(r"^\| `(\w+)", PAGE.partition("\n## ")[0], re.MULTILINE)
    assert sorted(listed) == sorted(vlmkit.__all__) == dir(vlmkit)
    assert all(getattr(vlmkit, name).__name__ == name for name in listed)


def test_importing_and_composing_load_no_torch():
    code = "import sys, vlmkit; vlmkit.compose('recipe=demo'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_pages_examples_run_and_do_what_they_say():
    def run():
        names = {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
        # The model outlives the training that came after it.
        assert names["model"].generate([{"prompt": "Which colour?", "image": "red.png"}], max_new_tokens=4) == [
            names["answer"]
        ]

    run_alone(run)
    plain, changed = (lines_of(f"runs/{name}")[0]["loss"] for name in ("first", "second"))
    assert changed == pytest.approx(plain / 2, rel=1e-2) and changed != plain / 2  # Halved, and with noise.
    norm = "language_model.decoder.final_layernorm.weight"
    assert [(saved_tensors(f"runs/{name}")[norm] == 1).all() for name in ("first", "second")] == [False, True]


def test_a_config_cannot_be_changed():
    config = vlmkit.compose("recipe=demo")
    with pytest.raises(Exception, match="read-only"):
        config.train.steps = 3
    with pytest.raises(AttributeError, match="read-only"):
        config.scale = "tiny"


def test_under_torchrun_each_rank_gets_the_hooks_and_only_the_first_logs(data):
    class StopAfterValidation(Callback):
        def on_validation_end(self, trainer, module):
            Path(f"seen_{trainer.global_rank}").write_text(str(module.validation_results()["loss"]))
            trainer.should_stop = True

    def script():
        os.environ.update(TORCHELASTIC_RUN_ID="none", GROUP_WORLD_SIZE="1")
        exits, os._exit = os._exit, sys.exit  # The test's ranks must hand back a result.
        keys = ("train.steps=9", "train.val_every=2", f"data.val={data}", "eval.generate=false", "eval.samples=0")
        config = vlmkit.compose(*short_run(data, "run", *keys, f"loggers.table._target_={CSV}"))
        try:
            return vlmkit.train(config, callbacks=[StopAfterValidation()])
        except SystemExit as exit_:
            return exit_.code
        finally:
            os._exit = exits

    assert run_ranks(2, script) == [{"step": 2}, 0] and saved_steps("run") == [2]
    assert [float(Path(f"seen_{rank}").read_text()) for rank in (0, 1)] == [metrics("run")[-1]["val_loss"]] * 2
    (logged,) = Path("run/lightning_logs").iterdir()
    rows = list(csv.DictReader((logged / "metrics.csv").read_text().splitlines()))
    assert [float(row["loss"] or row["val_loss"]) for row in rows] == [
        line.get("loss", line.get("val_loss")) for line in metrics("run")
    ]
    settings = yaml.safe_load((logged / "hparams.yaml").read_text())
    assert settings["train"]["steps"] == 9 and not {"launcher", "loggers", "callbacks"} & set(settings)


def test_hooks_are_refused_where_they_would_not_reach_the_ranks():
    class KeepsASet(Callback):
        def state_dict(self):
            return {"seen": {1}}

    config = vlmkit.compose("recipe=demo", *TWO_RANKS)
    with pytest.raises(vlmkit.InputError, match=r"callbacks and data_step would not reach.*--nproc-per-node 2"):
        vlmkit.train(config, callbacks=[Callback()], data_step=print)
    for callback, reason in (
        (KeepsASet(), "KeepsASet.state_dict.*JSON.*holds a set"),
        (ModelCheckpoint(), "itself; set checkpoint.every"),
        (Callback, "instance"),
    ):
        with pytest.raises(vlmkit.InputError, match=reason):
            vlmkit.train(config, callbacks=[callback])
    assert not Path("runs").exists()


def test_a_registered_family_keeps_to_its_own_model_types_and_its_own_process():
    def check():
        class Mine(Qwen3VLArchitecture):
            pass

        with pytest.raises(vlmkit.InputError, match="qwen3_vl is the model_type of Qwen3-VL"):
            vlmkit.register_family(Mine)
        with pytest.raises(vlmkit.InputError, match=r"lacks model_types, .*small_settings"):
            vlmkit.register_family(type("Empty", (vlmkit.Architecture,), {}))
        Mine.model_types = ("mine",)
        vlmkit.register_family(Mine)
        with pytest.raises(vlmkit.InputError, match="the registered family would not reach"):
            vlmkit.train(vlmkit.compose("recipe=demo", "model.overrides.model_type=mine", *TWO_RANKS))

    run_alone(check)


@pytest.mark.exhaustive
def test_an_installed_family_serves_the_commands(data, tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[vlmkit.families]\nmine = my_family:Mine\n")
    (tmp_path / "my_family.py").write_text(
        "from vlmkit.models.qwen3_vl.config import Qwen3VLArchitecture\n"
        "class Mine(Qwen3VLArchitecture):\n    model_types, title = ('mine',), 'My own'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    outcome = command("train", *short_run(data, "run", "train.steps=1", "model.overrides.model_type=mine"))
    assert outcome.status == 0 and "My own" in outcome.out
    assert command("generate", "run", "--prompt", "Hi", "--max-new-tokens", 2).status == 0
    assert command("export", "run", "hf").status == 0


def test_a_config_trains_as_it_was_composed(data):
    def script():
        Path("mine.yaml").write_text("defaults: [demo, _self_]\noptim: {lr: 0.01, warmup: 0}\n")
        words = ("recipe=mine.yaml", f"data.train={data}", "train.steps=1", "run.dir=runs/${now:%f}")
        config = vlmkit.compose(*words)
        Path("mine.yaml").write_text("defaults: [demo, _self_]\noptim: {lr: 0.02}\n")
        vlmkit.train(config)
        return config.run.dir

    assert "  lr: 0.01\n" in Path(run_alone(script), "config.yaml").read_text()


@pytest.mark.parametrize(
    ("entry", "phrase"),
    [
        ({"_target_": "absent_package.Logger"}, "No module named 'absent_package'"),
        ({"_target_": "pathlib.Path.cwd"}, "is no class"),
        ({"_target_": "pathlib.Path"}, "is not a subclass of Logger"),
        ({"_target_": CSV, "colour": 1}, "unexpected keyword argument 'colour'"),
        ({"_target_": CSV, "name": {"_target_": "pathlib.Path"}}, "only the logger is built"),
        ({"_target_": "lightning.pytorch.loggers.WandbLogger"}, "needs a package"),
    ],
)
def test_a_bad_logger_is_refused_by_its_key(entry, phrase, demo_job, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", False)
    config = replace(demo_job.config, loggers={"dropped": None, "mine": entry})
    with pytest.raises(vlmkit.InputError, match=f"^loggers.mine.*{re.escape(phrase)}"):
        recipe_loggers(replace(demo_job, config=config))


@pytest.fixture(scope="module")
def demo_job():
    return make_job("recipe=demo")
