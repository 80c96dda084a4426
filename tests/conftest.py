import jax
import pytest

from exjax.passes import pipeline
from exjax_ir.verifier import verify


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    """Every pass that any test runs is verified."""
    monkeypatch.setattr(pipeline, "after_each_pass", verify)


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    """No test reads or writes the user's own cache."""
    monkeypatch.setenv("EXJAX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def on_cpu():
    """For tests of what only a CPU does, on a machine that has a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
