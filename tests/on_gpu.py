"""A pytest plugin that chooses the tests for a GPU: `pytest -p tests.on_gpu -m ""`.

A test matters there if its outcome depends on what the device computes. So every quick test runs, also a new one,
unless it is listed here or has the fixture `on_cpu`. Of the slow tests, those of tests/devices run.
"""

import importlib.util
import sys
import unittest
from pathlib import Path
from types import ModuleType

TESTS = Path(__file__).parent
LEFT_OUT = {
    "They read, write or check programs. What they then run is kernels that other tests run": """
        architectures backend frontends fuzz gguf_files ir pte saving testing
        generation/test_conversion.py generation/test_data_dependence.py passes/test_patterns.py
        quantization/test_canonical.py quantization/test_sources.py serving/test_padding_proof.py
    """,
    "They are about text, the package or the host's own work": """
        cli extras generation/test_chat.py generation/test_decoding.py quantization/test_large.py
        test_docs.py test_every_kernel.py test_gpu_check.py test_notebooks.py test_packaging.py test_pretrained.py
        test_private_names.py test_public_api.py test_view.py
    """,
    "They name the platform themselves": """
        backends native devices/test_faults.py devices/test_steps.py runtime/test_native.py
    """,
}
_PATHS = {TESTS / name for names in LEFT_OUT.values() for name in names.split()}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests of every folder")


def pytest_configure():
    # torch's operator database needs only a base class from it. Without it, the conformance slice would be skipped.
    if not importlib.util.find_spec("expecttest"):
        sys.modules["expecttest"] = stand_in = ModuleType("expecttest")
        stand_in.TestCase = unittest.TestCase


def pytest_ignore_collect(collection_path):
    return collection_path in _PATHS or None


def pytest_collection_modifyitems(config, items):
    def matters(item):
        is_quick = not item.get_closest_marker("slow")
        is_wanted = is_quick or config.getoption("--slow") or TESTS / "devices" in item.path.parents
        return is_wanted and "on_cpu" not in item.fixturenames

    items[:] = filter(matters, items)
