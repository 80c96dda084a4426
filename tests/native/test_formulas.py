"""The epilogue's formulas, over the whole range of float32."""

import math

import numpy as np
import pytest

from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.types import TensorType
from exjax_kernels.native.gemm.epilogue import HALVES, Epilogue, Step
from exjax_kernels.native.layers.elementwise import elementwise
from tests.native import references
from tests.native.examples import BINARY_STEPS, EFFORT, UNARY_STEPS

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
EDGES = np.float32([0.0, -0.0, np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30, 3, -3, 6, 0.5, -0.5, 88, -88, 100, -100])


def apply(machine, step, *inputs):
    epilogue = Epilogue(len(inputs), (step,), len(inputs))
    with machine.running():
        return elementwise(machine.cpu, inputs[0], epilogue, inputs[1:]), epilogue


def test_each_formula_agrees_with_its_jax_kernel(machine):
    x = np.concatenate([EDGES, np.linspace(-12, 12, 2001, dtype=np.float32)])
    pairs = [array.ravel() for array in np.meshgrid(EDGES, EDGES)]
    for steps, inputs in [(UNARY_STEPS, [x]), (BINARY_STEPS, pairs)]:
        for step in steps:
            result, epilogue = apply(machine, step, *inputs)
            np.testing.assert_allclose(result, references.epilogue(epilogue, *inputs), 2e-6, 2e-6, err_msg=str(step))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_cast_rounds_to_the_nearest_half(machine, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([EDGES, halves, halves[1:] / 2 + halves[:-1] / 2, halves * np.float32(1.001), [HUGE]])
        expected = x.astype(dtype).astype(np.float32)
    result, _ = apply(machine, Step("aten._to_copy.default", (("self", 0),), (("dtype", dtype),)), x)
    np.testing.assert_array_equal(result, expected)


# Each function in float64, and the most that it may be off, in units in the last place.
EXACT = {
    "exp": (np.exp, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "tanh": (np.tanh, 6),
    "erf": (np.vectorize(math.erf), 6),
}


@pytest.mark.parametrize("name", EXACT)
def test_accuracy(machine, name):
    """On floats of every exponent, and densely where the functions bend, underflow and overflow."""
    function, most = EXACT[name]
    every = np.arange(0, 2**32, 2**32 // (50_021 * EFFORT)).astype(np.uint32).view(np.float32)
    dense = [np.linspace(-end, end, 25_000 * EFFORT, dtype=np.float32) for end in (9, 105)]
    x = np.concatenate([every, *dense, EDGES, np.float32([TINY, HUGE, -HUGE, 88.72283, 88.72284])])
    result, _ = apply(machine, Step(f"aten.{name}.default", (("self", 0),)), x)
    exact = function(x.astype(np.float64))
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    # Results may be flushed to zero near the smallest normal float, as they are in XLA.
    units = (np.maximum(abs(result - exact) - 2 * TINY, 0) / np.spacing(abs(rounded)))[finite]
    assert units.max() <= most, f"at {x[finite][units.argmax()]}"
    assert name == "exp" or np.nanmax(abs(result)) == 1


def graph_of(op, dtype=np.float32, **constants):
    builder, type = GraphBuilder(), TensorType(dtype, (3,))
    x, residual = builder.add_input("x", type), builder.add_input("residual", type)
    y = builder.add("aten.sub.Tensor", type, self=residual, other=x, alpha=2)
    return builder.get_graph([builder.add(op, type, self=y, **constants)])


def test_an_epilogue_of_a_graph_keeps_the_sign_of_a_zero(machine):
    plus, minus = (Epilogue.of(graph_of("aten.div.Tensor", other=zero)) for zero in (0.0, -0.0))
    assert plus != minus  # or they would share their code
    with machine.running():
        result = elementwise(machine.cpu, np.float32([1, 2, 3]), minus, [np.float32([4, 4, 4])])
    np.testing.assert_array_equal(result, [-np.inf, np.nan, np.inf])


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("aten.sin.default", {}),
        ("aten.relu.default", {"dtype": np.float16}),
        ("aten.pow.Tensor_Scalar", {"exponent": 4}),
        ("aten.clamp.default", {"min": math.nan}),
        ("aten.gelu.default", {"approximate": "ret void"}),
    ],
)
def test_an_op_without_a_formula_makes_no_epilogue(op, options):
    with pytest.raises(ValueError, match="cannot be part of an epilogue"):
        Epilogue.of(graph_of(op, **options))
