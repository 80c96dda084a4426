"""Writes through the views of a method's memory, which the runtime allows although the exporter avoids them."""

from types import SimpleNamespace

import numpy as np
import pytest

import exjax
from exjax.frontends.pte.calls import import_call
from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.slots import TensorSlot
from exjax_ir.program import InputKind, InputSpec
from exjax_ir.types import TensorType

FLOAT = np.dtype("float32")
INPUT, STATIC_VIEW, VIEW, SIZE, RESULT = range(5)


def slot(*shape, address=None):
    return TensorSlot(FLOAT, shape, tuple(range(len(shape))), False, "", address, None)


@pytest.fixture
def memory():
    slots = [slot(4, address=(1, 0)), slot(2, 2, address=(1, 0)), slot(4, 1), (4, 1), slot(2, 2)]
    memory = Memory(SimpleNamespace(size=0), slots, [INPUT])
    memory.declare(INPUT, memory.builder.declare(InputSpec(InputKind.USER_INPUT, "x"), TensorType(FLOAT, (4,))))
    import_call(memory, "executorch_prim.et_view.default", [INPUT, SIZE, VIEW])
    return memory


def test_a_write_through_one_view_reaches_the_input_and_the_other_view(memory):
    import_call(memory, "aten.relu_.default", [STATIC_VIEW, RESULT])
    with memory.nested():
        memory.read(VIEW)
    memory.builder.finish([memory.read(VIEW), memory.read(RESULT)])
    x = np.array([-1, 2, -3, 4], FLOAT)
    column, square = exjax.compile(memory.builder.get_program())(x)
    assert (x.tolist(), column.tolist(), square.tolist()) == ([0, 2, 0, 4], [[0], [2], [0], [4]], [[0, 2], [0, 4]])


def test_a_branch_cannot_write_through_a_view_of_an_outer_tensor(memory):
    with pytest.raises(exjax.UnsupportedError, match="from outside it"), memory.nested():
        import_call(memory, "aten.relu_.default", [STATIC_VIEW, RESULT])
