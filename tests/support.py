"""What the tests share."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import exjax
from exjax_ir.arrays import to_numpy
from exjax_ir.graph import DELEGATE

needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch cannot export it rightly")


class Fn(torch.nn.Module):
    """A function as a module; `buffers` are passed to it by keyword."""

    def __init__(self, fn, **buffers):
        super().__init__()
        self.fn, self.names = fn, list(buffers)
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, *args):
        return self.fn(*args, **{name: getattr(self, name) for name in self.names})


def as_module(fn):
    return fn if isinstance(fn, torch.nn.Module) else Fn(fn)


def to_torch(array):
    array = np.array(array)
    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if array.dtype.name == "bfloat16"
        else torch.from_numpy(array)
    )


def leaves_in_order(tree):
    if isinstance(tree, dict | tuple | list):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_in_order(item)]
    return [tree]


def assert_same(actual, expected, **tolerances):
    """Values at torch's tolerances, dtypes and shapes, for a result of exjax and one of PyTorch."""
    pairs = zip(leaves_in_order(actual), pytree.tree_leaves(expected), strict=True)
    for index, (ours, theirs) in enumerate(pairs):
        if isinstance(theirs, torch.Tensor):
            assert isinstance(ours, jax.Array), f"output {index} is a {type(ours)}"
            reference = to_torch(to_numpy(theirs))
            message = lambda text, index=index: f"output {index}: {text}"  # noqa: E731
            torch.testing.assert_close(to_torch(ours), reference, equal_nan=True, msg=message, **tolerances)
        else:
            assert type(ours) is type(theirs), f"output {index}"
            np.testing.assert_array_equal(ours, theirs, f"output {index}")


def assert_matches_torch(fn, *args, decomposed=False, calls=1, native=True, **tolerances):
    """Export, compile and run `calls` times, comparing results and mutated inputs with eager PyTorch's."""
    module = as_module(fn)
    exported = torch.export.export(copy.deepcopy(module), copy.deepcopy(args))
    run = exjax.compile(exjax.from_torch(exported.run_decompositions() if decomposed else exported), native=native)
    ours, theirs, module = copy.deepcopy(args), copy.deepcopy(args), copy.deepcopy(module)
    for _ in range(calls):
        with torch.no_grad():
            assert_same(run(*ours), module(*theirs), **tolerances)
        torch.testing.assert_close(
            *([t for t in pytree.tree_leaves(a) if torch.is_tensor(t)] for a in (ours, theirs)),
            equal_nan=True,
            **tolerances,
        )
    return run


def save(fn, args, path, kwargs=None, decomposed=False, **options):
    exported = torch.export.export(as_module(fn), args, kwargs, **options)
    torch.export.save(exported.run_decompositions() if decomposed else exported, path)
    return path


def ops_of(program):
    return [node.op for node in program.graph.walk() if node.op != DELEGATE]


def delegate_count(run):
    return sum(node.op == DELEGATE for node in run.program.graph.nodes)


def assert_gradients_match_torch(fn, x):
    """The Jacobian of each of `fn`'s results, in reverse and in forward mode."""
    apply, params, state = exjax.to_jax(exjax.from_torch(as_module(fn), (x,)))
    expected = torch.autograd.functional.jacobian(lambda x: tuple(pytree.tree_leaves(fn(x))), x)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_same(jax.jit(jacobian(lambda x: apply(params, state, x)[0]))(x.numpy()), expected)
