"""Which kernels a check really calls. An op in a file says little: a pass may replace it, or choose a variant."""

from contextlib import contextmanager
from unittest import mock

from exjax.lowering import evaluator


@contextmanager
def kernels_run():
    """Yields a set that gathers each kernel that is called, as its `repr`."""
    called, call_kernel = set(), evaluator.call_kernel

    def noting(kernel, *args, **kwargs):
        called.add(repr(kernel))
        return call_kernel(kernel, *args, **kwargs)

    with mock.patch.object(evaluator, "call_kernel", noting):
        yield called
