"""The batch scripts that `--dry-run` prints. These need no Slurm."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from tests.support.commands import make_job, vlmkit
from tests.support.runs import HOSTILE, write_samples
from vlmkit.base.process import stop_request
from vlmkit.config.keys import FIELDS
from vlmkit.launch.exchange import Exchange, Watch


def dry_run(*words):
    outcome = vlmkit("train", "--dry-run", *words)
    assert outcome.status == 0, outcome.err
    comments = outcome.out.partition("# sbatch gets:\n")[2].partition("# Each rank runs")[0]
    return yaml.safe_load(outcome.out), "".join(line[2:] + "\n" for line in comments.splitlines())


def test_a_recipe_goes_to_the_cluster_that_it_is_sized_for_with_the_sites_keys():
    keys = "account=vision partition=gpu qos=high time=1-00:00:00 gpu_type=h100 sbatch.mem=0 sbatch.exclusive=true"
    config, script = dry_run("recipe=llama4_scout", "launcher=slurm", *(f"launcher.{key}" for key in keys.split()))
    assert config["train"]["precision"] == "bf16" and config["sized_for"]["nodes"] > 1
    assert {line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")} >= {
        *("account=vision", "partition=gpu", "qos=high", "time=1-00:00:00", "mem=0", "exclusive"),
        *("gpus-per-node=h100:8", "ntasks-per-node=8", "cpus-per-task=5", f"nodes={config['sized_for']['nodes']}"),
    }
    assert not list(Path().iterdir())


def options_of(*words):
    lines = dry_run("launcher=slurm", *words)[1].splitlines()
    return dict(line.removeprefix("#SBATCH --").partition("=")[::2] for line in lines if line.startswith("#SBATCH"))


def test_memory_and_the_warning_follow_from_the_plan_then_from_saves_and_a_sites_values_win(monkeypatch):
    monkeypatch.setattr("vlmkit.launch.scheduler.node_megabytes", lambda partition: 2 << 20)
    plan = vlmkit("plan", "recipe=llama4_maverick", "--json").json()
    small, large = options_of("recipe=qwen3_vl_2b", "peft=lora"), options_of("recipe=llama4_maverick")
    assert int(large["mem"].removesuffix("G")) * 2**30 > plan["checkpoint_bytes"] / plan["nodes"]
    assert 4 < int(small["mem"].removesuffix("G")) < int(large["mem"].removesuffix("G"))
    assert small["signal"] == "USR1@300" and int(large["signal"][5:]) > plan["checkpoint_bytes"] / 5e9 > 300

    for megabytes, asked in ((16_000, "16000M"), (1, None)):  # A small node, and a site that counts no memory.
        monkeypatch.setattr("vlmkit.launch.scheduler.node_megabytes", lambda partition, size=megabytes: size)
        assert options_of("recipe=qwen3_vl_8b").get("mem") == asked

    Path("run/logs").mkdir(parents=True)
    Path("run/logs/pace.json").write_text('{"step_seconds": 20, "save_seconds": 400}')
    assert options_of("recipe=qwen3_vl_2b", "run.dir=run")["signal"] == "USR1@840"
    own = options_of("recipe=qwen3_vl_2b", "run.dir=run", "launcher.sbatch.mem_per_gpu=9G", "launcher.warn_seconds=60")
    assert (own.get("mem"), own["mem-per-gpu"], own["signal"]) == (None, "9G", "USR1@60")


def test_the_script_is_short():
    script = dry_run("recipe=qwen3_vl_8b", "launcher=slurm")[1]
    assert 10 < len([line for line in script.splitlines() if line and not line.startswith("#")]) < 30


def test_a_containers_image_and_mounts_reach_srun_as_they_were_typed(tmp_path):
    """Pyxis is not here, so the script runs with stand-ins for Slurm's commands."""
    data, image = write_samples(tmp_path / HOSTILE, count=1), f"registry#{HOSTILE}"
    keys = (f"launcher.container={image}", "launcher.mounts=['/a b:/c']", f"data.train={data}", "run.dir=run")
    _, script = dry_run("recipe=qwen3_vl_8b", "launcher=slurm_container", "launcher.env.NCCL_DEBUG=WARN", *keys)
    Path("srun").write_text(f"#!{sys.executable}\nimport json, sys\njson.dump(sys.argv, open('srun.json', 'w'))\n")
    Path("scontrol").write_text("#!/bin/sh\necho node\n")
    for name in ("srun", "scontrol"):
        Path(name).chmod(0o755)
    subprocess.run(["bash"], input=script, text=True, check=True, env={"PATH": f"{tmp_path}:{os.defpath}"})
    arguments = json.loads(Path("srun.json").read_text())
    value = dict(itertools.pairwise(arguments))
    assert (value["--container-image"], value["--container-env"]) == (image, "NCCL_DEBUG")
    mounts = {"/a b:/c", f"{data.parent}:{data.parent}", f"{tmp_path}/run:{tmp_path}/run"}
    mounts |= {f"{cache}:{cache}" for cache in (os.environ["VLMKIT_CACHE"], constants.HF_HUB_CACHE)}
    assert mounts < set(value["--container-mounts"].split(","))


@pytest.mark.parametrize(
    ("key", "phrase"),
    [
        ("launcher.account=a\ntouch executed", "line break"),
        ("launcher.sbatch.comment=a'b", "a quote"),
        ("launcher.sbatch.x\ntouch executed=1", "long option"),
        ("launcher.sbatch.nodes=2", "use launcher.nodes"),
        ("launcher.sbatch.gpus-per-task=1", "use launcher.devices"),
        ("launcher.srun=['--gpus-per-task=1']", "hides a node's other GPUs"),
        ("launcher.sbatch.gpu-bind=single:1", "hides a node's other GPUs"),
        ("launcher.time=soon", "is not a time"),
        ("launcher.warn_seconds=14400", "leaves nothing"),
        ("launcher.mounts=['/a:/a']", "needs launcher.container"),
        ("launcher.env.A=/nemo_run", "would rewrite"),
        ("launcher.node_rank=1", "belongs to launcher=local"),
        ("launcher.devices=1", "multiple of 2 ranks"),
        ("launcher.devices=2", "on each H100, which has 79.6 GiB"),
    ],
)
def test_what_a_batch_job_cannot_carry_is_refused(key, phrase):
    vlmkit("train", "--dry-run", "recipe=qwen3_vl_8b", "launcher=slurm", key).refused(phrase)


def test_submitting_where_there_is_no_slurm_names_the_way_out(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    vlmkit("train", "recipe=demo", "launcher=slurm").refused("no sbatch here", "launcher.ssh_host")


def test_the_docs_name_each_key_of_launching_and_of_runs():
    docs = "".join((Path(__file__).parents[2] / "docs" / name).read_text() for name in ("launching.md", "runs.md"))
    keys = [key for key in FIELDS if key.startswith(("launcher.", "sized_for.", "checkpoint.", "run."))]
    assert "launcher.nodes" in keys and [key for key in keys if f"`{key}`" not in docs] == []


@pytest.mark.parametrize(("spent", "left", "stops"), [(3000, 700, True), (3000, 900, False), (100, 700, False)])
def test_a_job_stops_in_time_for_the_save_that_it_has_measured(spent, left, stops, monkeypatch):
    job, now = make_job("recipe=demo", "run.dir=run"), time.monotonic()
    job.run.logs.mkdir(parents=True)
    job.run.pace.write_text('{"step_seconds": 10, "save_seconds": 400}')
    monkeypatch.setattr(stop_request, "number", 0)
    Watch(job, Exchange.new(job), 0, sys.stderr, time_limit=now + left, _began=now - spent)._look()
    assert stop_request.number == (signal.SIGUSR1 if stops else 0)
