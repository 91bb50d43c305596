"""The published SmolVLM-256M on photographs, against transformers. The hub's cache keeps its 513 MB."""

from pathlib import Path

import pytest
import sklearn.datasets.images
import torch

import vlmkit
from tests.models.test_against_transformers import conversations, our_logits
from tests.support.commands import make_job
from tests.support.generation import their_tokens
from tests.support.measuring import assert_equal, measured, on_grid
from tests.support.ranks import run_alone
from tests.support.samples import chat, write_jsonl
from vlmkit.base.hub import HubError
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.job.sources import ModelSource, processor_folder
from vlmkit.resolve.downloads import weights_folder
from vlmkit.verification import oracle
from vlmkit.verification.measure import training_data

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = Path(sklearn.datasets.images.__file__).parent
TEMPLE, FLOWER = PHOTOS / "china.jpg", PHOTOS / "flower.jpg"  # Both 640 x 427.
QUESTION = "<image>What is in this photograph?"


@pytest.fixture(scope="module")
def published():
    def download():
        source = ModelSource("model.pretrained", NAME)
        try:
            return processor_folder(source) and weights_folder(source, frozenset())
        except HubError as error:
            return str(error)

    if isinstance(folder := run_alone(download), str):
        pytest.skip(folder)
    return folder


def tuning(folder, photo, *more):
    data = write_jsonl(Path("chats.jsonl"), [chat(QUESTION, "Something worth a look.", images=[photo])])
    keys = ("data.pack=false", "train.global_batch=1", "parallel=single")
    return (f"model.pretrained={folder}", f"data.train={data}", *keys, *more)


def with_tiles_along(folder, along):
    """The published folder, but for how far its processor enlarges an image."""
    (own := Path("model")).mkdir()
    for file in folder.iterdir():
        if file.name == "preprocessor_config.json":
            text = file.read_text()
            assert text.count("2048") == 1
            (own / file.name).write_text(text.replace("2048", str(512 * along)))
        else:
            (own / file.name).symlink_to(file.resolve())
    return own.absolute()


@pytest.mark.exhaustive
@pytest.mark.parametrize("along", [1, 2], ids=["1 tile", "5 tiles"])
def test_loss_and_every_gradient(along, published):
    words = tuning(with_tiles_along(published, along), TEMPLE)
    job = make_job(*words)
    (reference,) = on_grid(job, lambda grid: oracle.measure_transformers(job))
    assert_equal(measured(*words, steps=1), reference)


@pytest.mark.parametrize("along", [1, pytest.param(4, marks=pytest.mark.exhaustive)], ids=["1 tile", "13 tiles"])
def test_logits(along, published):
    """They reach 25, where transformers' own fp32 is over 1e-4 from its fp64. So both are measured against fp64."""
    job = make_job(*tuning(with_tiles_along(published, along), FLOWER))

    @torch.no_grad()
    def errors(grid):
        (model,), data = build_chunks(job, grid, starting_weights(job)), training_data(job)
        (sample,), oracle_model = conversations(data), oracle.load_oracle(job.config.model.pretrained)
        theirs = oracle.oracle_logits(oracle_model, data.encoder.processor, sample)
        exact = oracle.oracle_logits(oracle_model.double(), data.encoder.processor, sample)
        return [(logits - exact).abs().max().item() for logits in (our_logits(job, model, [[sample]]), theirs)]

    ((ours, theirs),) = on_grid(job, errors, seconds=550)
    print(f"from fp64: ours {ours:.1e}, theirs {theirs:.1e}")
    assert ours < min(2 * theirs, 1e-3)


@pytest.mark.parametrize("along", [1, pytest.param(2, marks=pytest.mark.exhaustive)], ids=["1 tile", "5 tiles"])
def test_greedy_tokens(along, published):
    folder, prompts = with_tiles_along(published, along), [chat(QUESTION, images=[FLOWER])]
    (answer,) = run_alone(lambda: vlmkit.load_model(folder).generate(prompts, max_new_tokens=16))
    assert "flower" in answer.text
    assert [answer.tokens] == run_alone(lambda: their_tokens(folder, prompts, 16))
