import pytest

from tests.support.data import model_words


@pytest.fixture
def qwen(checkpoint):
    """The words that pick a tiny Qwen3-VL, with the processor that transformers saved."""
    return model_words(checkpoint("qwen3_vl"))
