import pytest


def rarely(*values):
    """A case that repeats another's behaviour, and so is left to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
