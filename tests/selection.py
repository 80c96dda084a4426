"""Leaving some of a test's cases to `make test-slow`. The quick ones must reach the same code."""

import pytest


def slow(*values):
    """One case of `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *quick):
    """All the cases of a test that has one parameter."""
    return [*quick, *(slow(case) for case in cases if case not in quick)]
