import os
import subprocess
from pathlib import Path

import nemo_run  # noqa: F401  (Once here, and not in each forked launcher.)
import pytest

from tests.support.commands import train_on_ranks
from tests.support.runs import short_run, write_samples


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def one_rank(data, tmp_path_factory):
    """one_rank(steps) is the metrics of an unbroken run on one rank."""
    folder = tmp_path_factory.mktemp("one-rank") / "run"
    return lambda steps: train_on_ranks(*short_run(data, folder, f"train.steps={steps}", "checkpoint.every=0"))[:steps]


@pytest.fixture
def slurm(tmp_path):
    """slurm(*words) runs one of Slurm's commands. Tests never submit to a real cluster, and leave no job behind."""
    if not Path(os.environ.get("SLURM_CONF", "/slurm.conf")).with_name(".slurm-sandbox").exists():
        pytest.skip("needs the Slurm sandbox: run `tools/with-slurm make test` as root")

    def run(*words):
        return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout.strip()

    yield run
    for line in run("squeue", "--noheader", "--format=%i %Z").splitlines():
        if line.partition(" ")[2].startswith(str(tmp_path)):
            run("scancel", line.split()[0])


@pytest.fixture(autouse=True)
def nothing_is_executed(tmp_path):
    yield
    assert not list(tmp_path.glob("**/executed"))
