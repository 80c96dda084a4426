"""Our kernels, and which of them a check really calls. An op in a file says little: a pass may replace it."""

import importlib
import pkgutil
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from unittest import mock

import jax

from exjax import backends
from exjax.lowering import evaluator
from exjax_kernels import call, out_variant, writes
from exjax_kernels.on_host import host_registry
from exjax_kernels.registry import Registry, default_registry, is_ours


def _ships(kernel):
    """Whether it comes with exjax, and not from a test."""
    return is_ours(kernel) or kernel in host_registry.kernels(kernel.name)


@cache
def registered_kernels():
    """Those of our registries, the backends' included, by their `repr`, which is how a check reports them."""
    names = [module.name for module in pkgutil.walk_packages(backends.__path__, f"{backends.__name__}.")]
    items = [item for name in names for item in vars(importlib.import_module(name)).values()]
    registries = {default_registry, host_registry, *(item for item in items if isinstance(item, Registry))}
    kernels = [kernel for each in registries for op in each.names() for kernel in each.kernels(op) if _ships(kernel)]
    by_name = {repr(kernel): kernel for kernel in sorted(kernels, key=repr)}
    assert len(by_name) == len(kernels), "two registries have one kernel under one variant's name"
    return by_name


def functions_of(kernels):
    """Overloads and aliases often share one function, and then one case serves them all."""
    return {registered_kernels()[name].fn for name in kernels if name in registered_kernels()}


@contextmanager
def kernels_run():
    """Yields a set that gathers each of our kernels that gives a result, as its `repr`. Inferring types is no run."""
    called, call_kernel, eval_shape = set(), call.call_kernel, jax.eval_shape
    is_inferring = ContextVar("is_inferring", default=False)

    def noting(kernel, *args, **kwargs):
        result = call_kernel(kernel, *args, **kwargs)
        if _ships(kernel) and not is_inferring.get():
            called.add(repr(kernel))
        return result

    def inferring(*args, **kwargs):
        before = is_inferring.set(True)
        try:
            return eval_shape(*args, **kwargs)
        finally:
            is_inferring.reset(before)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(jax, "eval_shape", inferring))
        for module in (call, evaluator, out_variant, writes):
            patches.enter_context(mock.patch.object(module, "call_kernel", noting))
        yield called
