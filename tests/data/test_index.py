"""A cached index is used only with the code that made it."""

import importlib
import inspect
from pathlib import Path

import pytest

from tests.support.data import open_data
from tests.support.samples import chat, write_jsonl
from vlmkit.data import index


@pytest.fixture
def encoder(qwen):
    return open_data(*qwen, f"data.train={write_jsonl(Path('data.jsonl'), [chat('q', 'a')])}")[0]


def folder_in_a_new_process(encoder):
    index._package_digest.cache_clear()
    try:
        return index.load_index(index.DataSource(Path("data.jsonl").absolute()), encoder, print).folder
    finally:
        index._package_digest.cache_clear()


def test_a_change_to_the_video_code_indexes_again(encoder, monkeypatch):
    first, video, read = folder_in_a_new_process(encoder), Path(inspect.getfile(type(encoder.video))), Path.read_bytes
    assert folder_in_a_new_process(encoder) == first
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + (b"# Edited." if path == video else b""))
    assert folder_in_a_new_process(encoder) != first


@pytest.mark.parametrize("edited", ["inputs.py", "helpers.py"])
def test_a_change_to_a_registered_familys_package_indexes_again(encoder, edited, monkeypatch):
    (package := Path(f"family_{Path(edited).stem}")).mkdir()
    (package / "inputs.py").write_text("class Mine: ...\n")
    (package / "helpers.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    encoder.__class__ = type(
        "Encoder", (type(encoder), importlib.import_module(f"{package}.inputs").Mine), {"__module__": "vlmkit"}
    )
    first = folder_in_a_new_process(encoder)
    assert folder_in_a_new_process(encoder) == first
    (package / edited).write_text("class Mine: ...  # Edited.\n")
    assert folder_in_a_new_process(encoder) != first


def test_code_with_no_file_never_shares_an_index_between_processes(encoder):
    encoder.__class__ = type("InANotebook", (type(encoder),), {"__module__": "cell"})
    assert folder_in_a_new_process(encoder) != folder_in_a_new_process(encoder)
