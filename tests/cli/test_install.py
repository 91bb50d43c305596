"""The commands of an installed copy, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import step_metrics, vlmkit
from vlmkit.base.hardware import Gpu
from vlmkit.cli.commands import install

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=os.pathsep.join([str(ROOT / ".uv/bin"), os.environ["PATH"]]))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not UV, reason="uv is not installed; `make install` gets it")
def test_a_wheel_holds_every_module_and_recipe_and_trains(tmp_path):
    for folder in ("src", "conf", "recipes", "launchers"):
        shutil.copytree(ROOT / folder, f"source/{folder}", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, "source")
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", "dist", "source")
    run(UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", "site", *Path("dist").glob("*.whl"))

    def names(folder, pattern):
        return {path.relative_to(folder) for path in Path(folder).rglob(pattern)}

    assert names("site/vlmkit", "*.py") == names("source/src/vlmkit", "*.py")
    for folder in ("conf", "recipes", "launchers"):
        assert names(f"site/vlmkit/{folder}", "*.yaml") == names(f"source/{folder}", "*.yaml")
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = "from vlmkit.config import files; print(files.shipped('recipe')['demo'])"
    assert run(sys.executable, "-c", where, env=installed).startswith(str(tmp_path / "site"))
    output = run(
        "site/bin/vlmkit", "train", "recipe=llama4_omni_8b", "scale=tiny", env=installed, stdin=subprocess.DEVNULL
    )
    assert len(step_metrics("runs/llama4_omni_8b-tiny")) == 10
    assert "Warning" not in output


def test_recipes_lists_names_and_sizes_as_json():
    listed = {recipe["name"]: recipe for recipe in vlmkit("recipes", "--json").json()}
    assert (listed["llama4_maverick"]["parameters"], listed["llama4_maverick"]["devices"]) == (401_583_781_376, 512)


def test_doctor_names_a_transformer_engine_that_needs_a_newer_cublas(tmp_path, monkeypatch):
    (tmp_path / "transformer_engine.py").write_text(
        "raise OSError('undefined symbol: cublasLtGroupedMatrixLayoutInit')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    outcome = vlmkit("doctor")
    rows = {line[:18].strip(): line[18:] for line in outcome.out.splitlines()}
    assert outcome.status == 0 and rows["backend torch"] == rows["several ranks"] == "ready"
    assert "nvidia-cublas>=13.4" in rows["backend te"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("capability", "kernel"),
    [((8, 0), "torch's flash attention"), ((7, 5), "torch's memory-efficient kernel, in fp32")],
)
def test_doctor_says_which_attention_kernel_a_gpu_gets(capability, kernel, monkeypatch):
    driver = f"torch.cuda.get_device_capability = lambda: {capability}; "
    monkeypatch.setattr(install, "visible_gpus", lambda: [Gpu("A GPU", 16 << 30)])
    monkeypatch.setattr(install, "_ATTENTION", f"import torch; {driver}{install._ATTENTION}")
    monkeypatch.setattr(install, "_fault", lambda code: None)
    assert f"attention         {kernel}\n" in vlmkit("doctor").out
