import jax
import numpy as np
import pytest
import torch

from exjax_ir.errors import ExecutionError, InputError, UnsupportedError
from exjax_ir.ops import ops
from exjax_kernels.out_variant import Dynamism, Out, call_out_variant
from exjax_kernels.registry import Registry

X = np.arange(6, dtype="float32").reshape(2, 3) - 2.5


def to_copy(x, out, **options):
    return call_out_variant("aten._to_copy.out", x, out=out, **options)


@pytest.mark.parametrize("dtype", ["int64", "float64", "bfloat16", "bool"])
def test_takes_its_dtype_from_out_and_fills_and_returns_it(dtype):
    out = Out(dtype, (2, 3))
    assert to_copy(X, out) is out
    np.testing.assert_array_equal(np.asarray(out), X.astype(dtype), strict=True)


def test_static_out_of_another_shape_is_refused_and_unchanged():
    out = to_copy(np.full((3, 2, 1, 1), 7), Out("int32", (3, 2, 1, 1)))
    with pytest.raises(InputError, match=r"\(3, 1, 1, 2\) does not fit Out\(int32, \(3, 2, 1, 1\), STATIC\)"):
        to_copy(X.reshape(3, 1, 1, 2), out)
    np.testing.assert_array_equal(out, np.full((3, 2, 1, 1), 7, "int32"), strict=True)


@pytest.mark.parametrize("bound", [(2, 3), (10, 10)])
def test_bound_out_is_resized_up_to_its_capacity(bound):
    out = Out("float32", bound, Dynamism.DYNAMIC_BOUND)
    np.testing.assert_array_equal(to_copy(X, out), X, strict=True)
    with pytest.raises(InputError, match="capacity"):
        to_copy(np.ones(out.capacity + 1), out)
    assert out.shape == (2, 3)
    assert to_copy(np.ones(bound), out).shape == bound


def test_unbound_out_grows():
    np.testing.assert_array_equal(to_copy(X, Out("float32", (1, 1), Dynamism.DYNAMIC_UNBOUND)), X, strict=True)


@pytest.mark.parametrize(
    "options", [{"non_blocking": True}, {"memory_format": "channels_last"}, {"memory_format": torch.preserve_format}]
)
def test_non_blocking_and_other_memory_formats_are_refused(options):
    with pytest.raises(UnsupportedError, match=r"non_blocking|contiguous_format"):
        to_copy(X, Out("float32", (2, 3)), **options)


@pytest.mark.parametrize("memory_format", [None, "contiguous_format", torch.contiguous_format])
def test_contiguous_memory_format_is_accepted(memory_format):
    np.testing.assert_array_equal(to_copy(X, Out("float32", (2, 3)), memory_format=memory_format), X)


def test_serves_any_op():
    total = call_out_variant(ops.aten.add.out, torch.from_numpy(X), X, alpha=2, out=Out(torch.float64, (2, 3)))
    np.testing.assert_array_equal(total, 3 * X.astype("float64"), strict=True)
    joined = call_out_variant(torch.ops.aten.cat.out, [total, X], out=Out("float64", (4, 3)))
    np.testing.assert_array_equal(joined, np.concatenate([3 * X, X]))
    found = call_out_variant("aten.nonzero.out", X[1], out=Out("int64", (9, 1), Dynamism.DYNAMIC_BOUND))
    np.testing.assert_array_equal(found, [[0], [1], [2]])
    drawn = call_out_variant("aten.rand.out", (4,), out=Out("float16", (4,)), key=jax.random.key(0))
    assert drawn.value.dtype == "float16" and drawn.value.any()


def test_several_outs_change_together_or_not_at_all():
    values, indices = Out("float32", (2,)), Out("int64", (2,))
    with pytest.raises(InputError):
        call_out_variant("aten.max.dim_max", X, 1, max=values, max_values=Out("int64", (3,)))
    assert not values.value.any()
    assert call_out_variant("aten.max.dim_max", X, 1, max=values, max_values=indices) == (values, indices)
    assert np.asarray(values).tolist() == [-0.5, 2.5] and np.asarray(indices).tolist() == [2, 2]


def test_uses_the_given_registry():
    registry = Registry()
    with pytest.raises(UnsupportedError, match=r"aten\.neg\.default has no kernel"):
        call_out_variant("aten.neg.out", X, out=Out("float32", (2, 3)), registry=registry)
    registry.register("aten.neg.default")(lambda self: self * 2)
    out = call_out_variant("aten.neg.out", X, out=Out("float32", (2, 3)), registry=registry)
    np.testing.assert_array_equal(out, X * 2)


def test_misuse_is_named():
    with pytest.raises(InputError, match="not an out-variant"):
        call_out_variant("aten.add_.Tensor", X, X)
    with pytest.raises(InputError, match="must be given as Out"):
        to_copy(X, np.zeros((2, 3)))
    with pytest.raises(InputError, match="float32 cannot be stored"):
        call_out_variant("aten.sin.out", X, out=Out("int32", (2, 3)))
    with pytest.raises(ExecutionError, match="division by zero"):
        call_out_variant("aten.remainder.Tensor_out", np.ones(1, int), np.zeros(1, int), out=Out("int64", (1,)))
