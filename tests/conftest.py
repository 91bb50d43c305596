import functools
import gc
import importlib
import os

# Before torch loads: tests fork, and a forked process cannot use its parent's threads.
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import PIL.Image
import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.checkpoints import make_checkpoint  # noqa: E402
from vlmkit.verification.fixture import write_chats  # noqa: E402

# What a run imports only once it is under way, which is a third of a short one's time.
LATE_IMPORTS = (
    "vlmkit.training.run",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.models.mimo.optimizer",
    "transformers.models.auto.processing_auto",
    "s3fs",  # Lightning asks whether the log's folder is in an object store.
)


@pytest.fixture(scope="session", autouse=True)
def cheap_forks():
    """Do once what each forked rank would do again, and keep its collector from copying this process's pages."""
    PIL.Image.init()
    for family in ("llama4", "qwen3_vl", "mllama", "smolvlm", "llava"):
        importlib.import_module(f"vlmkit.models.prompts.{family}")
    importlib.import_module("vlmkit.models.towers.encoders")
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    # Ranks outnumber cores, and gloo's threads spin on a lock whenever they preempt its holder.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VLMKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(kind) is a Hugging Face folder that transformers wrote. Tests share it, so copy it to change it."""

    @functools.cache
    def make(kind, size="tiny", seed=0):
        folder = tmp_path_factory.mktemp(f"{kind}-{size}")
        make_checkpoint(kind, folder, size, seed)
        return folder

    return make


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """A JSONL of 11 samples: text only, one image and several, of odd sizes, with one exchange and more."""
    return write_chats(tmp_path_factory.mktemp("chats"), seed=0)
