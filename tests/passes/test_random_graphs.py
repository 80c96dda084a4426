"""The passes change no result: small random graphs, optimised and as they were built."""

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import exjax
from exjax.ir import InputKind, ProgramBuilder
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target

# Every step keeps this shape, and its sizes are equal, so a confusion of dim orders shows in values and not in shapes.
SHAPE = (2, 4, 4, 4)


def steps(call, weight):
    def conv(x, size, groups):
        return call("conv2d", x, weight(4, 4 // groups, size, size), weight(4), 1, size // 2, 1, groups)

    return {
        "conv": lambda x, y: conv(x, 3, 1),
        "pointwise_conv": lambda x, y: conv(x, 1, 1),
        "depthwise_conv": lambda x, y: conv(x, 3, 4),
        "grouped_conv": lambda x, y: conv(x, 3, 2),
        "transposed_conv": lambda x, y: call("conv_transpose2d.input", x, weight(4, 2, 3, 3), None, 1, 1, 0, 2),
        "batch_norm": lambda x, y: call(
            "batch_norm", x, weight(4), None, weight(4), call("exp", weight(4)), False, 0.1, 1e-5, False
        ),
        "linear": lambda x, y: call("linear", x, weight(4, 4), weight(4)),
        "add": lambda x, y: call("add.Tensor", x, y),
        "scale": lambda x, y: call("mul.Tensor", x, weight(4, 1, 1)),
        "gate": lambda x, y: call("mul.Tensor", x, call("mean.dim", y, [2, 3], True)),
        "constant": lambda x, y: call("sub.Tensor", x, call("tanh", weight(*SHAPE))),
        "relu": lambda x, y: call("relu", x),
        "softmax": lambda x, y: call("softmax.int", x, 1),
        "permute": lambda x, y: call("permute", x, [0, 3, 1, 2]),
        "view": lambda x, y: call("view", call("clone", x), SHAPE),
        "pad": lambda x, y: call("pad", x, [1, -1, 0, 0, -1, 1], "constant", 0.5),
        "pool": lambda x, y: call("max_pool2d_with_indices", x, 3, 1, 1)[0],
        "cat": lambda x, y: call("slice.Tensor", call("cat", [x, y], -3), 1, 2, 6),
    }


def check_optimised_equals_unoptimised(recipe):
    """For each step, a recipe has its name and how many values back its two operands are."""
    b, random = ProgramBuilder(), np.random.default_rng(0)

    def weight(*shape):
        return b.placeholder(
            f"w{random.integers(2**62)}", random.normal(0, 0.3, shape).astype("float32"), InputKind.PARAMETER
        )

    available = steps(lambda op, *args: b.call_operator(f"aten.{op}", args), weight)
    x = random.standard_normal(SHAPE, np.float32)
    values = [b.placeholder("x", x)] * 4
    for name, first, second in recipe:
        values.append(available[name](values[-first], values[-second]))
    b.output(values[-2:])
    program, target = b.get_program(), Target()
    plain = jax.jit(lambda *inputs: Evaluator(target, target.context()).run(program.graph, *inputs))
    expected = tuple(plain(x, *program.weights.values()))
    chex.assert_trees_all_close(exjax.compile(program)(x), expected, rtol=1e-4, atol=1e-4)


NAMES = list(steps(None, None))
RECIPES = st.lists(st.tuples(st.sampled_from(NAMES), st.integers(1, 2), st.integers(1, 4)), min_size=4, max_size=12)


@pytest.mark.parametrize("seed", range(3))
def test_every_step_in_a_random_order(seed):
    random = np.random.default_rng(seed)
    for half in np.array_split(random.permutation(NAMES), 2):  # the error would grow over a longer chain
        check_optimised_equals_unoptimised([(name, 1, random.integers(1, 5)) for name in half])


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(RECIPES)
def test_an_optimised_program_equals_the_unoptimised_one(recipe):
    check_optimised_equals_unoptimised(recipe)
