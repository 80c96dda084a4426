from dataclasses import replace

import chex
import numpy as np
import pytest

import exjax
from exjax.ir import InputKind, ProgramBuilder, ScalarType, SpecViolationError, TensorType, ops, verify
from exjax.lowering.target import Target
from exjax.passes.partition import partition
from exjax_ir.op_def import find_schema
from exjax_ir.schema import functional_schema, op_names


@pytest.fixture
def program():
    b = ProgramBuilder()
    weight = b.placeholder("w\x1b[2J", np.ones(2, "float32"), InputKind.PARAMETER)
    b.output([b.call_operator(ops.aten.neg.default, (b.call_operator(ops.aten.relu.default, (weight,)),))])
    return b.get_program()


def test_a_use_before_its_definition_is_shown_in_place(program):
    with pytest.raises(SpecViolationError, match=r"%relu is used where it is not defined\n> %neg.*\n  %relu"):
        verify(replace(program, graph=replace(program.graph, nodes=program.graph.nodes[::-1])))


def with_last_node(program, **changes):
    *nodes, last = program.graph.nodes
    changed = replace(last, **changes)
    return replace(program, graph=replace(program.graph, nodes=(*nodes, changed), outputs=changed.outputs))


WRONG_TYPES = [TensorType("int8", (7,)), TensorType("float64", (2,)), TensorType("float32", (3,)), ScalarType("int")]


@pytest.mark.parametrize("type", WRONG_TYPES, ids=str)
def test_a_result_must_have_the_type_that_its_op_gives(program, type):
    with pytest.raises(SpecViolationError, match=r"gives float32\[2\], and not"):
        verify(with_last_node(program, types=[type]))
    b = ProgramBuilder()
    with pytest.raises(SpecViolationError, match=r"gives float32\[2\], and not"):
        b.call_operator(ops.aten.relu.default, (b.placeholder("x", np.ones(2, "float32")),), types=[type])


def test_a_wrong_dtype_that_nobody_verified_is_not_cast(program):
    unverified = with_last_node(program, types=[TensorType("float16", (2,))])
    with pytest.raises(exjax.ExecutionError, match="gave float32, where the program has float16"):
        exjax.compile(unverified)()


@pytest.mark.parametrize("type", [TensorType("int8", (2,)), TensorType("float32", (7,))], ids=str)
def test_a_file_with_a_wrong_type_does_not_load(program, type, tmp_path):
    exjax.save(with_last_node(program, types=[type]), tmp_path / "m.exjax")
    with pytest.raises(SpecViolationError, match=r"aten\.neg\.default"):
        exjax.load(tmp_path / "m.exjax")


def test_a_cast_that_a_file_leaves_implicit_becomes_a_node(program, tmp_path):
    exjax.save(with_last_node(program, types=[TensorType("float16", (2,))]), tmp_path / "m.exjax")
    loaded = exjax.load(tmp_path / "m.exjax")
    assert [node.op for node in loaded.graph.nodes][1:] == ["aten.neg.default", "aten._to_copy.default"]
    chex.assert_trees_all_equal(exjax.compile(loaded)(), np.full(2, -1, "float16"), strict=True)


@pytest.mark.parametrize("op", ["aten.nag.default", "exjax.neg"])
def test_an_op_must_be_defined_or_declared(program, op):
    with pytest.raises(SpecViolationError, match=f"{op} is not a known op"):
        verify(with_last_node(program, op=op))


def test_a_delegate_must_have_the_types_of_its_graph(program):
    with pytest.raises(SpecViolationError, match="must have the inputs and outputs of its graph"):
        verify(with_last_node(partition(program, Target()), types=[TensorType("int8", (7,))]))


def test_a_builder_declares_a_custom_op_but_not_a_misspelled_one():
    b = ProgramBuilder()
    x = b.placeholder("x", np.ones(2, "float32"))
    with pytest.raises(SpecViolationError, match=r"near names are .*aten\.neg\.default"):
        b.add("aten.nag.default", x.type, self=x)
    b.output(b.add("mine.neg.default", x.type, self=x))
    verify(program := b.get_program())
    assert program.graph.nodes[0].custom


def test_a_weight_must_have_its_type(program):
    with pytest.raises(SpecViolationError, match=r"is not float32\[2\]"):
        verify(replace(program, weights=dict.fromkeys(program.weights, np.ones(3, "float32"))))


def test_names_cannot_drive_a_terminal(program):
    assert str(program).startswith(r"%w\x1b[2J: float32[2] = parameter")


def test_every_schema_parses_to_its_own_name():
    assert [find_schema(name).op for name in op_names()] == op_names()


@pytest.mark.parametrize(
    ("op", "functional"),
    [
        ("add_.Tensor", "add.Tensor"),
        ("add.out", "add.Tensor"),
        ("__iand__.Scalar", "__and__.Scalar"),
        ("pow_.Scalar", "pow.Tensor_Scalar"),
        ("max.dim_max", "max.dim"),
        ("_to_copy.out", "_to_copy.default"),
        ("normal_.default", "normal_functional.default"),
    ],
)
def test_writing_ops_map_to_functional_ones(op, functional):
    assert functional_schema(find_schema(f"aten.{op}")).op == f"aten.{functional}"
