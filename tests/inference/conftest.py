import functools

import pytest

from tests.support.generation import their_tokens, write_prompts
from tests.support.ranks import run_alone

NEW_TOKENS = 34  # The Llama 4 fixtures attend within chunks of 32 tokens, and raise the temperature every 8.


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def greedy(checkpoint, prompts):
    """greedy(kind) is what transformers generates for the prompts: enough to cross a chunk's end from anywhere."""

    @functools.cache
    def tokens(kind):
        folder = checkpoint(kind)
        answers = run_alone(lambda: their_tokens(folder, prompts, NEW_TOKENS if "llama4" in kind else 12))
        assert len({token for answer in answers for token in answer}) > 12  # Not one token over and over.
        return answers

    return tokens
