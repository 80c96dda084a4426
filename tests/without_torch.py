"""A pytest plugin for an environment without torch: `pytest -p tests.without_torch`.

Whatever imports torch is skipped, so no list says which tests run. Tests marked `replay` read what an environment with
torch has recorded, and fail if it has not.
"""

import importlib.util
import re

import pytest

# torch, what comes with it or is built on it, and what examples need beside it. Any other missing package is an error.
_ABSENT = {"torch", "sympy", "torchao", "executorch", "transformers", "gguf", "nbformat", "nbclient", "optax"}


def pytest_addoption(parser):
    parser.addoption("--replay-every", type=int, default=1, metavar="N", help="replay only every N-th recording")
    parser.addoption("--skip-missing", action="store_true", help="skip what lacks any other package too")


def pytest_collection_modifyitems(config, items):
    replays = [item for item in items if item.get_closest_marker("replay")]
    left_out = set(replays) - set(replays[:: config.getoption("--replay-every")])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _absent_package(error, config):
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = error and (error.name or "").partition(".")[0]
    is_optional = package and config.getoption("--skip-missing") and not re.match("exjax|tests|benchmarks", package)
    return package if is_optional or package in _ABSENT else None


def _skip(report, path, package):
    report.outcome, report.longrepr = "skipped", (str(path), 0, f"needs {package}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    try:
        report = yield
    except Exception as error:  # from a folder's conftest.py
        if not (package := _absent_package(error, collector.config)):
            raise
        return pytest.CollectReport(collector.nodeid, "skipped", (str(collector.path), 0, f"needs {package}"), [])
    if report.failed:
        # A file may fail on another development package before it reaches torch.
        source = collector.path.read_text("utf-8") if collector.path.is_file() else ""
        imports_torch = re.search(r"^import torch\b", source, re.MULTILINE) and not importlib.util.find_spec("torch")
        if package := "torch" if imports_torch else _absent_package(report.call.excinfo.value, collector.config):
            _skip(report, collector.path, package)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    may_skip = item.config.getoption("--skip-missing") or not item.get_closest_marker("replay")
    if call.excinfo and may_skip and (package := _absent_package(call.excinfo.value, item.config)):
        _skip(report, item.path, package)
    return report
