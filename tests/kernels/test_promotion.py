"""Properties: whatever the operands' dtypes and shapes, kernels promote and broadcast as PyTorch does."""

import jax
import numpy as np
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from exjax_ir.arrays import to_dtype, to_numpy
from exjax_ir.op_def import find_schema
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context
from exjax_kernels.dtypes import result_type
from exjax_kernels.registry import default_registry

aten = torch.ops.aten
REAL = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
REAL += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
BINARY = [aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.remainder.Tensor]
BINARY += [aten.floor_divide.default, aten.lt.Tensor, aten.eq.Tensor, aten.maximum.default, aten.atan2.default]
BINARY += [aten.pow.Tensor_Tensor, aten.bitwise_xor.Tensor, aten.logical_and.default, aten.copysign.Tensor]


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def ramp(shape, dtype):
    return (torch.arange(int(np.prod(shape))) % 5 + 1.5).reshape(shape).to(dtype)


def operands(dtypes, scalars):
    return st.builds(ramp, st.sampled_from([(), (1,), (3,)]), st.sampled_from(dtypes)) | st.sampled_from(scalars)


def imported(operand):
    return to_numpy(operand) if torch.is_tensor(operand) else operand


def assert_kernel_matches(op, *args):
    try:
        expected = op(*args)
    except (RuntimeError, NotImplementedError):
        assume(False)
    kernel = default_registry.candidates(str(op))[0]

    def run(arrays):
        given = [arrays.get(position, arg) for position, arg in enumerate(args)]
        return call_kernel(kernel, find_schema(str(op)).bind(given), Context())

    with jax.enable_x64(True):
        actual = jax.jit(run)({position: to_numpy(arg) for position, arg in enumerate(args) if torch.is_tensor(arg)})
    assert (actual.dtype, actual.shape, actual.weak_type) == (to_dtype(expected.dtype), expected.shape, False)
    torch.testing.assert_close(torch.tensor(np.asarray(actual).astype("float64")).to(expected.dtype), expected)


@examples(400)
@given(st.lists(operands([*REAL, torch.complex64, torch.complex128], [True, 2, 2.5, 1j]), min_size=2, max_size=2))
def test_result_type_is_pytorchs(pair):
    expected = torch.result_type(*pair)
    assume(expected != torch.complex32)  # JAX has no such dtype
    with jax.enable_x64(True):
        assert result_type(*map(imported, pair)) == to_dtype(expected)


@examples(60)
@given(st.sampled_from(BINARY), operands(REAL, [True]).filter(torch.is_tensor), operands(REAL, [True, 3, 0.3]))
def test_binary_ops_promote(op, first, second):
    assert_kernel_matches(op, first, second)


@examples(30)
@given(
    st.sampled_from(BINARY),
    mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=4),
    st.lists(st.sampled_from(REAL), min_size=2, max_size=2),
)
def test_binary_ops_broadcast(op, shapes, dtypes):
    assert_kernel_matches(op, *map(ramp, shapes.input_shapes, dtypes))


@examples(30)
@given(
    st.sampled_from([aten.where.self, aten.clamp.Tensor, aten.addcmul.default]),
    mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3, max_dims=3),
    st.lists(st.sampled_from(REAL), min_size=3, max_size=3),
)
def test_ternary_ops_promote_and_broadcast(op, shapes, dtypes):
    first, second, third = map(ramp, shapes.input_shapes, dtypes)
    assert_kernel_matches(op, first > 2 if op is aten.where.self else first, second, third)
