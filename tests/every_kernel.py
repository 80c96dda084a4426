"""A pytest plugin that fails the run unless it has tested every kernel: `pytest -p tests.every_kernel`.

A kernel is tested if a test calls it, then compares arrays, and passes. Only those that this machine cannot run, such
as cuDNN's, are excused.
"""

import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest import mock

import jax
import numpy.testing  # noqa: F401
import pytest

from tests.conformance.kernels_run import functions_of, kernels_run, registered_kernels

# The functions that compare a result with its reference, by module. chex's and `assert_same` call these.
COMPARISONS = {
    "numpy.testing": ["assert_allclose", "assert_array_equal", "assert_array_less", "assert_equal"],
    "torch.testing": ["assert_close"],
    "tests.conformance.check": ["compare_values"],
    "tests.zoo.check": ["compare_values"],
}


@contextmanager
def kernels_compared():
    """Yields a set that gathers each kernel whose call is followed by a comparison that holds."""
    compared = set()

    def noting(compare):
        @wraps(compare)
        def compare_and_note(*args, **kwargs):
            __tracebackhide__ = True
            compare(*args, **kwargs)
            compared.update(called)

        return compare_and_note

    with kernels_run() as called, ExitStack() as patches:
        for module in filter(None, map(sys.modules.get, COMPARISONS)):
            for name in COMPARISONS[module.__name__]:
                patches.enter_context(mock.patch.object(module, name, noting(getattr(module, name))))
        yield compared


def untested_kernels(tested):
    functions, platform = functions_of(tested), jax.default_backend()
    return {
        name
        for name, kernel in registered_kernels().items()
        if kernel.fn not in functions and kernel.runs_here() and platform in (kernel.platforms or [platform])
    }


class EveryKernel:
    """With xdist, each worker says what it has left untested, and what all of them have left is the answer."""

    def __init__(self):
        self.tested, self.left_by_workers, self.untested = set(), [], set()
        self.has_passed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self.has_passed = False
        with kernels_compared() as compared:
            result = yield
        if self.has_passed:
            self.tested |= compared
        return result

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self.has_passed = report.passed

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node, error):
        if not error:
            self.left_by_workers.append(set(node.workeroutput["untested"]))

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["untested"] = sorted(untested_kernels(self.tested))
        elif session.exitstatus == pytest.ExitCode.OK:  # a test that fails leaves its kernels untested anyway
            self.untested = set.intersection(*self.left_by_workers or [untested_kernels(self.tested)])
            if self.untested:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.untested:
            terminalreporter.section("FAILED: no test compares what these kernels give with a reference", red=True)
            terminalreporter.line("\n".join([*sorted(self.untested), "See docs/conformance.md#every-kernel"]))


def pytest_configure(config):
    config.pluginmanager.register(EveryKernel())
