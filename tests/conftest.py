import gc
import os
import sys
import tempfile
from dataclasses import replace

import jax
import pytest

from exjax.passes import constants, pipeline
from exjax_ir.verifier import verify

# XLA's options for `--quick-xla`, each with its default. They change how a fused loop becomes machine code, which takes
# half of the suite's time. exjax's passes and native kernels are as always.
XLA_OPTIONS = {"xla_backend_optimization_level": (0, 3), "xla_cpu_parallel_codegen_split_count": (1, 32)}
if jax.__version_info__ < (0, 11):  # later versions have only the slower emitters
    XLA_OPTIONS["xla_cpu_use_fusion_emitters"] = (False, True)


def pytest_addoption(parser):
    parser.addoption("--quick-xla", action="store_true", help="XLA compiles sooner, and its code runs slower")


def pytest_configure(config):
    # Importing torch, JAX and transformers makes millions of objects, which the collector would search again and again.
    gc.set_threshold(50_000, 20, 100)
    is_worker = hasattr(config, "workerinput")  # which has the environment of the process that started it
    if config.getoption("--quick-xla") and not is_worker:
        flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in XLA_OPTIONS.items()]
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def default_xla(monkeypatch):
    """`exjax.compile` gives the machine code that a user gets, even under `--quick-xla`."""
    for name, (_, default) in XLA_OPTIONS.items():
        monkeypatch.setitem(constants.EXACT_OPTIONS, name, default)


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Every pass that any test runs is verified. It changes one method, and may retype a weight that others share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "after_each_pass", lambda program: verify(replace(program, methods={})))
        yield


@pytest.fixture(autouse=True, scope="session")
def caches(tmp_path_factory):
    """The folder of the tests' caches. Nothing reads or writes the user's own."""
    folder = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXJAX_CACHE_DIR", str(folder / "shared"))
        yield folder


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, caches):
    monkeypatch.setenv("EXJAX_CACHE_DIR", tempfile.mkdtemp(dir=caches))


@pytest.fixture(autouse=True)
def seeded_torch():
    """What a test draws does not depend on the tests that ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def on_cpu():
    """For tests of what only a CPU does, on a machine that has a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
