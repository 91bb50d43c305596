import pytest

from tests.support.commands import train_on_ranks
from tests.support.runs import short_run, write_samples


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A fresh model with the built-in tokenizer, saved and validated at steps 2, 4 and 6. Copy it to change it."""
    folder = tmp_path_factory.mktemp("small")
    data = write_samples(folder / "data", 6)
    steps = ("train.steps=6", "train.val_every=2", "checkpoint.every=2", "checkpoint.keep=3", "eval.generate=false")
    train_on_ranks(*short_run(data, folder / "run", f"data.val={data}", *steps))
    return folder / "run"
