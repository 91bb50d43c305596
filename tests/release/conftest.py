import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted((Path(__file__).parent / "pinned").iterdir())


def pytest_generate_tests(metafunc):
    """A test runs for each release, and one that takes a `line` for each of that release's command lines."""
    if "line" not in metafunc.fixturenames:
        metafunc.parametrize("release", RELEASES, ids=lambda release: release.name)
        return
    cases = [
        pytest.param(release, line, id=f"{release.name}-{line[:70]}", marks=[pytest.mark.exhaustive] * _is_tiny(line))
        for release in RELEASES
        for line in json.loads((release / "command_lines.json").read_text())["train"]
    ]
    metafunc.parametrize(("release", "line"), cases)


def _is_tiny(line):
    return line.split()[1:] == ["scale=tiny", "launcher.accelerator=cpu"]


@pytest.fixture(autouse=True)
def moved_here(release, tmp_path):
    """The release's files, in another place than the one that they record."""
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def results(release):
    return json.loads((release / "results.json").read_text())


@pytest.fixture
def command_lines(release):
    return json.loads((release / "command_lines.json").read_text())
