import jax.numpy as jnp
import numpy as np
import pytest
import torch

import exjax
from exjax.ir import InputKind, IrMode, OutputKind, ProgramBuilder, SpecViolationError, TensorType, ops, symbol
from exjax_ir.verifier import verify_edge

ONES = np.ones((3, 5), "float32")


@pytest.fixture
def b():
    return ProgramBuilder()


def test_a_buffer_counts_up(b):
    x = b.placeholder("x", ONES)
    n = b.placeholder("n", np.ones(5, "float32"), input_kind=InputKind.BUFFER)
    total = b.call_operator(ops.aten.add.Tensor, (x, n))
    b.output(
        [total, b.call_operator(ops.aten.add.Scalar, (n, 1))], [OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION]
    )
    run = exjax.compile(b.get_program())
    np.testing.assert_array_equal(run(ONES), 2 * ONES)
    np.testing.assert_array_equal(run(ONES), 3 * ONES)
    np.testing.assert_array_equal(run.state["n"], [3] * 5)


def test_kinds_keep_their_order(b):
    kinds = [InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT, InputKind.BUFFER, InputKind.PARAMETER]
    values = [b.placeholder(kind.value, ONES, kind) for kind in kinds]
    total = b.call_operator(ops.aten.add.Tensor, (values[0], values[3]))
    output_kinds = [OutputKind.USER_INPUT_MUTATION, OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION]
    b.output([total] * 3, output_kinds)
    program = b.get_program()
    assert [spec.kind for spec in program.graph_signature.input_specs] == kinds
    assert [spec.kind for spec in program.graph_signature.output_specs] == output_kinds
    run, x = exjax.compile(program), np.zeros_like(ONES)
    results = [run(x), run(x), x, run.state["buffer"]]
    np.testing.assert_array_equal(results, [2 * ONES] * 4)


def test_a_mutation_may_be_the_only_output(b):
    x = b.placeholder("x", ONES)
    b.output([b.call_operator(ops.aten.mul.Tensor, (x, 3))], [OutputKind.USER_INPUT_MUTATION])
    given = ONES.copy()
    assert exjax.compile(b.get_program())(given) == ()
    np.testing.assert_array_equal(given, 3 * ONES)


@pytest.mark.parametrize("targets", [["second"], [None, "second"]])
def test_an_unclear_target_must_be_named(b, targets):
    first, _ = (b.placeholder(name, ONES, InputKind.BUFFER) for name in ("first", "second"))
    outputs = (
        [first, b.call_operator(ops.aten.neg.default, (first,))],
        [OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION],
    )
    with pytest.raises(SpecViolationError, match=r"first, second.*targets="):
        b.output(*outputs)
    b.output(*outputs, targets=targets)
    run = exjax.compile(b.get_program())
    run()
    assert {name: array[0, 0] for name, array in run.state.items()} == {"second": -1}


def test_several_outputs_are_a_tuple(b):
    b.output(b.call_operator(ops.aten.max.dim, (b.placeholder("x", ONES), 1)))
    result = exjax.compile(b.get_program())(np.eye(3, 5))
    assert type(result) is tuple
    assert [(array.dtype, array.tolist()) for array in result] == [("float32", [1, 1, 1]), ("int64", [0, 1, 2])]


def test_modes_and_their_verifiers():
    assert ProgramBuilder().mode is IrMode.EXIR
    assert ProgramBuilder().get_verifiers() == [verify_edge]
    assert ProgramBuilder(mode=IrMode.ATEN).get_verifiers() is None


@pytest.mark.parametrize(
    ("mode", "op"),
    [
        (IrMode.EXIR, ops.edge.aten.add.Tensor),
        (IrMode.EXIR, ops.aten.add.Tensor),
        (IrMode.ATEN, ops.aten.add.Tensor),
        (IrMode.ATEN, "aten.add.Tensor"),
        (IrMode.ATEN, torch.ops.aten.add.Tensor),
    ],
)
def test_ops_that_a_mode_accepts(mode, op):
    b = ProgramBuilder(mode)
    x = b.placeholder("x", ONES)
    b.output([b.call_operator(op, (x, x), {"alpha": 2})])
    np.testing.assert_array_equal(exjax.compile(b.get_program())(ONES), 3 * ONES)


def test_aten_mode_refuses_an_edge_op():
    b = ProgramBuilder(IrMode.ATEN)
    x = b.placeholder("x", ONES)
    b.output([b.call_operator(ops.edge.aten.add.Tensor, (x, x))])
    with pytest.raises(SpecViolationError, match=r"edge\.aten\.add\.Tensor"):
        b.get_program()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda b, x: b.call_operator(ops.aten.add.Tensor, (x, b.placeholder("y", np.ones(4)))),
            r"float32\[3, 5\], float64\[4\]",
        ),
        (lambda b, x: b.call_operator(ops.aten.ad.Tensor, (x, x)), r"not a known op.*aten\.add\.Tensor"),
        (lambda b, x: b.call_operator(ops.aten.add.Tensor, (x,)), "needs the argument 'other'"),
        (lambda b, x: b.call_operator(ops.aten.add.Tensor, (x, x, x)), "2 positional"),
        (lambda b, x: b.call_operator(ops.aten.add.Tensor, (x, x), {"beta": 1}), "no argument 'beta'"),
        (lambda b, x: b.call_operator(ops.aten.add.Tensor, (x, "one")), "'other' must be Tensor"),
        (lambda b, x: b.call_operator(ops.aten.permute.default, (x, 1)), "'dims' must be int"),
        (lambda b, x: b.call_operator(ops.aten.add_.Tensor, (x, x)), "writes in place"),
        (lambda b, x: ProgramBuilder().call_operator(ops.aten.neg.default, (x,)), "another builder"),
        (lambda b, x: ProgramBuilder().output([x]), "another builder"),
        (lambda b, x: b.placeholder("x", ONES), "used twice"),
        (lambda b, x: b.output([x], [OutputKind.BUFFER_MUTATION]), "no BUFFER"),
        (lambda b, x: b.get_program(), "no outputs"),
    ],
)
def test_mistakes_are_errors_at_their_call(b, call, message):
    with pytest.raises(SpecViolationError, match=message):
        call(b, b.placeholder("x", ONES))


@pytest.mark.parametrize(
    "value", [jnp.full(2, 1.5, jnp.bfloat16), torch.nn.Parameter(torch.full((2,), 1.5, dtype=torch.bfloat16))]
)
def test_placeholders_take_arrays_of_any_library(b, value):
    b.output([b.call_operator(ops.aten.mul.Scalar, (b.placeholder("w", value, InputKind.PARAMETER), 2))])
    result = exjax.compile(b.get_program())()
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [3, 3])


def test_equal_scalars_of_different_types_are_not_confused(b):
    x = b.placeholder("x", np.ones(2, "int32"))
    assert [b.call_operator(ops.aten.mul.Tensor, (x, one)).type.dtype for one in (1, 1.0)] == ["int32", "float32"]


def test_symbolic_sizes_are_inferred(b):
    x = b.placeholder("x", TensorType("float32", (symbol("n"), 6)))
    rows = b.call_operator(ops.aten.view.default, (x, (-1, 2)))
    b.output([b.call_operator(ops.aten.cat.default, ([rows, rows],))])
    assert str(b.get_program()).splitlines() == [
        "%x: float32[n, 6] = user_input",
        "%view: float32[3 * n, 2] = aten.view.default(self=%x, size=[-1, 2])",
        "%cat: float32[6 * n, 2] = aten.cat.default(tensors=[%view, %view])",
        "return %cat",
    ]
    assert exjax.compile(b.get_program())(np.ones((5, 6))).shape == (30, 2)
