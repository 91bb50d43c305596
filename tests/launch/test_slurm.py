"""Jobs on a real Slurm of two nodes, from tools/slurm-sandbox."""

import getpass
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.commands import train_on_ranks, vlmkit
from tests.support.marks import rarely
from tests.support.runs import (
    HOSTILE,
    Started,
    assert_follows,
    assert_same_tensors,
    lines_of,
    saved_tensors,
    short_run,
    untimed,
    wait_for,
    write_samples,
)

DOCS = Path(__file__).parents[2] / "docs/launching.md"
HELD = ("launcher=slurm", "launcher.sbatch.hold=true")


def status(run, *more):
    return json.loads(vlmkit("jobs", "status", run, "--json", *more).out)


@pytest.mark.parametrize("devices", [1, rarely(2)])
def test_a_signalled_job_of_two_nodes_requeues_and_ends_as_the_unbroken_local_run(slurm, tmp_path, one_rank, devices):
    data, run = write_samples(tmp_path / f"data {HOSTILE}"), tmp_path / f"run {HOSTILE}"
    keys = ("parallel.tp=2", "train.steps=30", "checkpoint.every=0")
    expected = train_on_ranks(*short_run(data, "whole", *keys, f"launcher.devices={2 * devices}"))
    Path("site.yaml").write_text("defaults: [slurm, _self_]\nnodes: 2\ndevices: 2\npartition: main\nretries: 0\n")
    keys += ("launcher=./site.yaml", "launcher.nodes=2", f"launcher.devices={devices}")
    keys += (f"launcher.env.NOTE={HOSTILE}",)
    words = ["train", *short_run(data, run, *keys, "launcher.wait=true")]
    vlmkit(*words).refused("launcher.job_dir")

    with Started(*words, "launcher.job_dir=jobs") as waiting:
        waiting.wait_for(lambda: lines_of(run))
        number = json.loads((run / "logs/job.json").read_text())["slurm"]["id"]
        notes = [each.get("NOTE") for each in waiting.descendants().values() if "SLURM_STEP_ID" in each]
        slurm("scancel", "--signal=USR1", number)  # As --signal does before the time limit.
        assert notes == [HOSTILE] * 2 * devices
        assert f"gres:gpu:{devices}" in slurm("scontrol", "show", "job", number)
        vlmkit(*words, "launcher=local", "parallel.tp=1", "launcher.nodes=1", "launcher.wait=false").refused(
            "jobs cancel"
        )
        outcome = waiting.finish(seconds=550)
    assert (outcome.status, outcome.err) == (0, "") and f"Submitted Slurm job {number}" in outcome.out
    assert outcome.out.count("Stopped by SIGUSR1") == 1 and "Restarts=1" in slurm("scontrol", "show", "job", number)
    assert untimed(lines_of(run)) == untimed(expected)
    assert_same_tensors(saved_tensors(run), saved_tensors("whole"))
    assert_follows(lines_of(run), one_rank(30))
    now = status(run)
    assert (now["state"], now["slurm_state"], now["step"], now["seconds_left"]) == ("finished", "COMPLETED", 30, 0)


def test_a_job_that_fails_without_progress_stops_requeueing_and_shows_its_error(slurm, data):
    keys = ("launcher=slurm", "launcher.accelerator=cpu", "optim.lr=1e30", "train.max_skipped_updates=0")
    submitted = vlmkit("train", *short_run(data, "run", *keys))
    assert submitted.status == 0
    number, log = re.match(r"Submitted Slurm job (\d+)\nLog: (.*)\n", submitted.out).groups()
    followed = vlmkit("jobs", "logs", "run", "--follow").out
    assert followed == Path(log).read_text()
    assert (followed.count("error: step"), followed.count("Requeueing job"), followed.count("Not requeueing")) == (
        2,
        1,
        1,
    )
    shown = vlmkit("jobs", "status", "run")
    assert shown.status == 1 and f"failed (Slurm job {number}: FAILED)" in shown.out and "chats.jsonl:" in shown.out


def test_waiting_exits_with_the_failure_of_a_job_that_never_reaches_python(slurm, data):
    keys = ("launcher=slurm", "launcher.wait=true", "launcher.setup=['ls /no/such/module']")
    outcome = vlmkit("train", *short_run(data, "run", *keys))
    assert outcome.status == 1 and "ended as FAILED" in outcome.err and "/no/such/module" in outcome.err
    vlmkit("train", *short_run(data, "run", "launcher=slurm", "launcher.partition=none")).refused("invalid partition")


@pytest.mark.parametrize("way", ["vlmkit", pytest.param("scancel", marks=pytest.mark.exhaustive)])
def test_a_cancelled_job_saves_and_does_not_requeue(slurm, data, way):
    keys = ("launcher=slurm", "train.steps=100000", "checkpoint.every=0", "data.workers=1")
    keys += ("callbacks.timer._target_=lightning.pytorch.callbacks.Timer",)
    assert vlmkit("train", *short_run(data, "run", *keys)).status == 0
    wait_for(lambda: lines_of("run"))
    running = status("run")
    assert running["state"] == "running" and running["slurm_time_left"].startswith("3:")
    if way == "vlmkit":
        assert vlmkit("jobs", "cancel", "run").status == 0
    else:
        slurm("scancel", running["job_id"])
        vlmkit("jobs", "logs", "run", "--follow")
    now = status("run")
    assert (now["state"], now["checkpoint"]) == ("stopped", now["step"])
    saved = json.loads(Path(f"run/checkpoints/step_{now['step']}/state.json").read_text())
    assert saved["callbacks"]["Timer"]["time_elapsed"]["train"] > 0
    assert running["job_id"] not in slurm("squeue", "--noheader", "--format=%i").split()


def test_verify_runs_on_two_nodes_of_two_ranks(slurm):
    keys = ("launcher=slurm", "launcher.nodes=2", "launcher.devices=2", "launcher.accelerator=cpu")
    keys += ("parallel.tp=2", "parallel.cp=2")
    result = vlmkit("verify", "recipe=demo", *keys, "--json").json()
    assert result["passed"] and {"tp=2", "cp=2"} <= set(result["layout"].split())


@pytest.mark.exhaustive
def test_eval_runs_as_a_job(slurm, data):
    words = short_run(data, "run", "train.steps=1", f"data.val={data}")
    vlmkit("eval", *words, "launcher=slurm").refused("no checkpoint")
    assert vlmkit("train", *words).status == 0
    assert vlmkit("eval", *words, "launcher=slurm", "--json").json() == vlmkit("eval", *words, "--json").json()


def test_a_sweep_submits_one_job_for_each_point_and_a_waiting_job_owns_its_folder(slurm, data):
    words = ["train", *short_run(data, "sweep", *HELD, "launcher.sbatch.comment=a b;$(touch executed)#")]
    assert vlmkit(*words, "--multirun", "train.seed=range(1,3)").status == 0
    for seed in (1, 2):
        run = f"sweep/train.seed={seed}"
        now = status(run)
        assert now["state"] == "pending" and f"seed: {seed}\n" in Path(run, "config.yaml").read_text()
        assert slurm("squeue", "-h", "-j", now["job_id"], "-o", "%k") == "a b;$(touch executed)#"
        vlmkit("train", *short_run(data, run)).refused(f"Slurm job {now['job_id']} is pending")
        assert "CANCELLED" in vlmkit("jobs", "cancel", run).out


def test_data_is_indexed_and_checked_before_the_queue_and_a_copy_does_not_own_the_job(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("VLMKIT_CACHE", str(tmp_path / "cache"))
    words = ["train", *short_run(write_samples(tmp_path / "data", 6), "run", *HELD)]
    Path("data/3.png").unlink()
    vlmkit(*words).refused("chats.jsonl:4", "3.png")
    assert vlmkit(*words, "data.on_error=skip").status == 0 and len(vlmkit("cache", "--json").json()) == 1
    number = status("run")["job_id"]
    assert re.search(r"MinMemoryNode=[1-9]\d*G", slurm("scontrol", "show", "job", number))
    shutil.copytree("run", "copy")
    vlmkit("jobs", "cancel", "copy")
    assert status("run")["state"] == "pending" and status("copy")["job_id"] is None


def test_a_changed_model_is_refused_before_it_is_queued(slurm, data):
    assert vlmkit("train", *short_run(data, "run", "train.steps=1")).status == 0
    vlmkit("train", *short_run(data, "run", *HELD, "freeze=vision")).refused("freeze.vision: was false")


@pytest.mark.parametrize("name", ["srun.sbatch", pytest.param("torchrun.sbatch", marks=pytest.mark.exhaustive)])
def test_the_sbatch_scripts_in_the_docs_train_and_requeue(slurm, tmp_path, one_rank, monkeypatch, name):
    (script,) = [block for block in re.findall(r"```bash\n(#!.*?)```", DOCS.read_text(), re.DOTALL) if name in block]
    Path(name).write_text(script)
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    data, run = write_samples(tmp_path / f"data {HOSTILE}"), tmp_path / f"run {HOSTILE}"
    smaller = ["--gpus-per-node=1", "--cpus-per-task=1", "--ntasks-per-node=1"]
    number = slurm("sbatch", "--parsable", *smaller, name, *short_run(data, run, "train.steps=30"))

    def ended():
        return number not in slurm("squeue", "--noheader", "--format=%i").split()

    wait_for(lambda: lines_of(run) or ended(), pause=0.1)
    slurm("scancel", "--signal=USR1", number)
    wait_for(ended, pause=1)
    log = Path(f"slurm-{number}.out").read_text()
    assert status(run)["state"] == "finished", log
    assert log.count("2 CPU ranks") == 2 and log.count("Stopped by SIGUSR1") == 1
    assert_follows(lines_of(run), one_rank(30))


@pytest.fixture
def ssh_profile(tmp_path):
    """A profile for an OpenSSH server that the client starts on a pipe, so that no port is opened."""
    server = shutil.which("sshd", path="/usr/sbin")
    if not server or not Path("/run/sshd").is_dir():
        pytest.skip("needs OpenSSH's server: run `tools/with-slurm make test` as root")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    variables = " ".join(f"{name}={os.environ[name]}" for name in ("SLURM_CONF", "PYTHONPATH") if name in os.environ)
    settings = [f"HostKey {tmp_path}/host", f"AuthorizedKeysFile {tmp_path}/user.pub", f"SetEnv {variables}"]
    Path("sshd_config").write_text("\n".join([*settings, "StrictModes no", "UsePAM yes", ""]))
    Path("known_hosts").write_text(f"login {Path('host.pub').read_text()}")
    options = [f"ProxyCommand={server} -i -f {tmp_path}/sshd_config", f"UserKnownHostsFile={tmp_path}/known_hosts"]
    profile = {
        "kind": "slurm",
        "ssh_host": f"{getpass.getuser()}@login",
        "ssh_options": ["-F/dev/null", f"-i{tmp_path}/user", "-oBatchMode=yes", *(f"-o{each}" for each in options)],
        "ssh_python": sys.executable,
        "ssh_dir": str(tmp_path / "cluster"),
    }
    Path("site.yaml").write_text(json.dumps(profile))
    Path("cluster").mkdir()
    return "launcher=./site.yaml"


def test_a_job_is_checked_submitted_and_cancelled_over_ssh(slurm, ssh_profile):
    write_samples(Path("cluster", HOSTILE))  # It is not where the command is typed.
    keys = (ssh_profile, "launcher.sbatch.hold=true", "launcher.job_dir=jobs")
    vlmkit("train", *short_run("missing.jsonl", "run", *keys)).refused("cluster/missing.jsonl")
    submitted = vlmkit("train", *short_run(f"{HOSTILE}/chats.jsonl", f"{HOSTILE}/run", *keys))
    assert submitted.status == 0, submitted.err
    assert status(f"{HOSTILE}/run", ssh_profile)["state"] == "pending"
    assert "CANCELLED" in vlmkit("jobs", "cancel", f"{HOSTILE}/run", ssh_profile).out
    Path("known_hosts").write_text(f"login {Path('user.pub').read_text()}")
    vlmkit("jobs", "status", "run", ssh_profile).refused("ssh did not reach")
