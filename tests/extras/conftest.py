from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def without_torch():
    """transformers would hold tokenizers back to an older version than users get."""
    assert not find_spec("torch")
    assert not find_spec("transformers")
