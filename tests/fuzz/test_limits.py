"""The kinds of fault that damaged files can cause, each at the one place that stops it."""

import numpy as np
import pytest

import exjax
from exjax._support import memory
from exjax.ir import InputKind, ScalarType, TensorType, symbol
from exjax_ir.builder import ProgramBuilder
from exjax_ir.program import InputSpec

X = np.arange(4, dtype="float32").reshape(1, 1, 2, 2)
OPEN = TensorType(X.dtype, [symbol(name) for name in "abcd"])


def one_op(op, type, **args):
    """Through the builder of the readers, which take a file's word for the types."""
    b = ProgramBuilder()
    b.output(b.add(op, type, **{"input" if "vec" in op or "conv" in op else "self": b.placeholder("x", X)}, **args))
    return b.get_program()


@pytest.fixture
def one_gib(monkeypatch):
    assert 2**28 < memory.host_memory() < 2**50
    monkeypatch.setattr(memory, "host_memory", lambda: 2**30)


def test_a_result_past_the_memory_that_exists(one_gib):
    run = exjax.compile(one_op("aten.repeat.default", OPEN, repeats=(1, 1, 2**14, 2**14)))
    with pytest.raises(exjax.ExecutionError, match=r"needs 4\.0 GiB of memory, and there are only 1\.0 GiB"):
        run(X)


def test_a_table_past_the_memory_that_exists(one_gib):
    sizes = {"output_size": (2, 2**36), "align_corners": False, "scale_factors": None}
    with pytest.raises(exjax.ExecutionError, match="GiB of memory"):
        exjax.compile(one_op("aten.upsample_bilinear2d.vec", OPEN, **sizes))(X)


def test_a_broadcast_weight_past_the_memory_that_exists(one_gib):
    b, weight = ProgramBuilder(), np.broadcast_to(np.float32(1), (2**15, 2**15))
    b.output(b.declare(InputSpec(InputKind.PARAMETER, "w"), TensorType(weight.dtype, weight.shape), weight))
    with pytest.raises(exjax.ExecutionError, match="a weight of the shape"):
        exjax.compile(b.get_program())


def test_sizes_that_would_overflow_in_xla():
    with pytest.raises(exjax.SpecViolationError, match="past the limit"):
        one_op("aten.constant_pad_nd.default", OPEN, pad=(2**62, 2**62))
    with pytest.raises(exjax.SpecViolationError, match="past the limit of 1 TiB"):
        exjax.compile(one_op("aten.repeat.default", OPEN, repeats=(2**31,) * 4))(X)


def test_the_largest_step_of_a_slice():
    run = exjax.compile(one_op("aten.slice.Tensor", OPEN, dim=3, step=2**63 - 1))
    assert run(X).tolist() == X[..., :1].tolist()


def test_more_sections_than_results():
    with pytest.raises(exjax.SpecViolationError, match="wrong number of results"):
        one_op("aten.tensor_split.sections", OPEN, sections=2**31)


def test_a_tensor_declared_as_a_number():
    b = ProgramBuilder()
    x = b.add("aten.neg.default", OPEN, self=b.placeholder("x", X))
    b.output(b.add("aten.cat.default", ScalarType("int"), tensors=(x, x)))
    with pytest.raises(exjax.ExjaxError, match="gave a tensor, where the program has int"):
        exjax.compile(b.get_program())(X)


def test_an_argument_that_a_pass_trips_over():
    with pytest.raises(exjax.SpecViolationError, match=r"(?s)cannot be applied.*export or copy it again"):
        exjax.compile(one_op("aten.conv2d.default", OPEN, weight="text"))
