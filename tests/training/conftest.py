import pytest

from tests.support.runs import write_samples


@pytest.fixture
def data(tmp_path):
    return write_samples(tmp_path / "data")
