"""The check that every kernel is tested can fail."""

from contextlib import suppress
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from tests.conformance.kernels_run import registered_kernels
from tests.every_kernel import EveryKernel, kernels_compared, untested_kernels

NEGATE = "aten.neg.default fallback"
X = np.float32([1, -2])


def negated(x):
    return call_op("aten.neg.default", {"self": x}, Context())


def test_a_call_counts_only_if_a_comparison_follows_and_holds():
    with kernels_compared() as compared:
        jax.eval_shape(negated, X)
        np.testing.assert_array_equal(X, X)
        result = negated(X)
        with suppress(AssertionError):
            np.testing.assert_array_equal(result, X)
        assert compared == set()
        np.testing.assert_array_equal(result, -X)
    assert compared == {NEGATE}


def test_our_own_ops_and_the_backends_kernels_are_not_excused():
    assert {NEGATE, "exjax.reorder fallback", "exjax.linear native"} <= untested_kernels([])
    assert untested_kernels(registered_kernels()) == set()


@pytest.mark.parametrize(("second", "status"), [([NEGATE], pytest.ExitCode.TESTS_FAILED), ([], pytest.ExitCode.OK)])
def test_a_run_fails_if_every_worker_leaves_a_kernel_untested(second, status):
    plugin, session = EveryKernel(), SimpleNamespace(config=None, exitstatus=pytest.ExitCode.OK)
    for untested in ([NEGATE, "exjax.linear native"], second):
        plugin.pytest_testnodedown(SimpleNamespace(workeroutput={"untested": untested}), None)
    plugin.pytest_sessionfinish(session)
    assert session.exitstatus == status
