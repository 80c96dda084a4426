"""Watches the evaluator, to learn which kernels a check runs and whether their own results have the right dtype."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from exjax.lowering.evaluator import Evaluator
from exjax_ir.types import TensorType
from exjax_kernels.dtypes import canonical


@dataclass
class Seen:
    kernels: set = field(default_factory=set)
    # The evaluator casts a result to the dtype that the file declares, so no output would show these.
    wrong_dtypes: dict = field(default_factory=dict)


@contextmanager
def watch_kernels():
    seen, call = Seen(), Evaluator.call

    def watched_call(evaluator, node, env):
        results, order = call(evaluator, node, env)
        seen.kernels.add(evaluator.target.kernel(node))
        for result, declared in zip(results, node.types):
            is_array = isinstance(declared, TensorType) and hasattr(result, "dtype")
            if is_array and result.dtype != canonical(declared.dtype):
                seen.wrong_dtypes[node.op] = f"the kernel of {node.op} gives {result.dtype}, not {declared.dtype}"
        return results, order

    with mock.patch.object(Evaluator, "call", watched_call):
        yield seen
