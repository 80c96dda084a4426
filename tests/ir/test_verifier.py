from dataclasses import replace

import numpy as np
import pytest

from exjax.ir import InputKind, ProgramBuilder, SpecViolationError, ops, verify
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
