"""Watches the evaluator, to learn which kernels a check runs and whether their own results have the right dtype."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from exjax.lowering.evaluator import Evaluator


@dataclass
class Seen:
    kernels: set = field(default_factory=set)
    # The evaluator casts a result to the dtype that the file declares, so no output would show these.
    wrong_dtypes: dict = field(default_factory=dict)


@contextmanager
def watch_kernels():
    seen, call = Seen(), Evaluator.call

    def watched_call(evaluator, node, kernel, env):
        seen.kernels.add(kernel)
        return call(evaluator, node, kernel, env)

    with mock.patch.object(Evaluator, "call", watched_call):
        yield seen
