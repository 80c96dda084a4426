"""The grouped product of a mixture of experts, by its JAX kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from exjax.backends import make_target
from exjax.passes.pipeline import CANONICAL, run_passes
from exjax_ir.arrays import to_numpy
from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from tests.selection import slow
from tests.support import Fn, assert_matches_torch, assert_same, ops_of

ROWS = 7
# The ends as given, and as they count.
ENDS = [
    ((2, 4, 5, 7), (2, 4, 5, 7)),
    ((0, 7, 7, 7), (0, 7, 7, 7)),
    ((1, 1, 3, 4), (1, 1, 3, 4)),
    ((0, 0, 0, 0), (0, 0, 0, 0)),
    ((-3, 5, 2, 2**31 - 1), (0, 5, 5, 7)),
]


def products(x, stack, ends):
    parts = [x[start:stop] @ matrix.T for start, stop, matrix in zip((0, *ends), ends, stack)]
    return torch.cat([*parts, x.new_zeros(len(x) - ends[-1], stack.shape[1])])


@pytest.mark.parametrize(
    ("platform", "dtype"), [("cpu", torch.float32), slow("cpu", torch.bfloat16), slow("tpu", torch.float32)]
)
def test_values_and_gradients(platform, dtype):
    """Small whole numbers leave nothing to round."""
    x, stack, weights = (torch.randint(-3, 4, shape).to(dtype) for shape in [(ROWS, 5), (4, 3, 5), (ROWS, 3)])

    @jax.jit
    def ours(x, stack, ends):
        def product(x, stack):
            return call_op("exjax.grouped_linear", {"input": x, "weight": stack, "ends": ends}, Context(platform))

        result, backward = jax.vjp(product, x, stack)
        return result, backward(to_numpy(weights))

    for given, counted in ENDS:
        expected, backward = torch.func.vjp(lambda x, stack: products(x, stack, counted), x, stack)  # noqa: B023
        assert_same(ours(to_numpy(x), to_numpy(stack), np.array(given, np.int32)), (expected, backward(weights)))


def test_the_kernel_of_transformers_own_op():
    x, stack, (ends, _) = torch.randn(ROWS, 5), torch.randn(4, 3, 5), ENDS[2]
    args = {"input": x.numpy(), "weight": stack.mT.numpy(), "offs": np.array(ends, np.int32)}
    actual = jax.jit(lambda args: call_op("transformers.grouped_mm_fallback.default", args, Context("cpu")))(args)
    assert_same(actual, products(x, stack, ends))


def test_either_order_of_a_stack_becomes_one_op():
    def both(x, stack, ends):
        return torch._grouped_mm(x, stack, ends), torch._grouped_mm(x, stack.transpose(-2, -1), ends)

    args = torch.randn(ROWS, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16(), torch.tensor([2, 2, 7], dtype=torch.int32)
    program = exjax.from_torch(Fn(both), args)
    nodes = run_passes(program, make_target(None, "cpu"), CANONICAL).graph.nodes
    assert [node.op for node in nodes] == ["aten.transpose.int", "exjax.grouped_linear", "exjax.grouped_linear"]
    assert_same(exjax.compile(program)(*args), both(*args))


def test_the_experts_results_are_gathered_and_added():
    def mixed(rows, chosen, weights):
        values, order = chosen.sort()
        unsorted = torch.empty_like(rows).index_copy(0, order, rows)
        total = (unsorted.view(2, 3, -1) * weights[..., None]).sum(1)
        # Sorted values need not be a permutation, so that scatter stays.
        return total, rows.view(2, 3, -1).bfloat16().sum(-2, keepdim=True), rows.index_copy(0, values, rows * 0)

    run = assert_matches_torch(mixed, torch.randn(6, 64), torch.tensor([4, 0, 5, 3, 0, 4]), torch.randn(2, 3))
    assert ops_of(run.program).count("aten.index_copy.default") == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(np.float32)])
def test_a_token_copies_only_its_own_experts(dtype, on_cpu):
    shapes = {"input": ((8, 1024), dtype), "weight": ((64, 1024, 1024), dtype), "ends": ((64,), np.int32)}
    args = {name: jax.ShapeDtypeStruct(*shape) for name, shape in shapes.items()}
    compiled = jax.jit(lambda args: call_op("exjax.grouped_linear", args, Context("cpu"))).lower(args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 10 * 1024 * 1024 * 4
