import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from exjax_ir.arrays import to_dtype, to_numpy
from exjax_kernels.xla.pointwise.casts import to
from tests.support import assert_matches_torch, needs_recent_torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS, torch.bool]
to_copy = torch.ops.aten._to_copy.default


def assert_casts_exactly(x, dtypes):
    with jax.enable_x64(True):
        results = jax.jit(lambda x: [to(x, to_dtype(dtype)) for dtype in dtypes])(to_numpy(x))
    for result, dtype in zip(results, dtypes):
        expected = to_copy(x, dtype=dtype)
        assert result.dtype == to_dtype(dtype)
        np.testing.assert_array_equal(np.asarray(result).astype("float64"), expected.double().numpy(), strict=True)


@pytest.mark.parametrize("shape", [(2, 4), (3, 4, 0, 5), ()])
def test_every_pair_of_dtypes(shape):
    values = torch.tensor([2.11, 0, 1, 0.52, 3.72, 99.9, 127, 64.5])[: math.prod(shape)].reshape(shape)
    for source in DTYPES:
        assert_casts_exactly(values.to(source), DTYPES)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_float_to_integer_truncates_toward_zero(dtype):
    assert to(jnp.array([-4.59, -0.52, 3.72]), np.dtype(dtype)).tolist() == [-4, 0, 3]


def test_narrow_integers_wrap_around():
    assert_casts_exactly(torch.tensor([-1.0, -4.59, 255.9, 256, 300.5, 70000]), [torch.uint8, torch.int64])
    assert_casts_exactly(torch.tensor([-1, 256, 2**40 + 130]), [torch.uint8, torch.int8, torch.int16, torch.int32])


def test_to_and_from_bool():
    assert to(jnp.array([0, -0.0, 0.1, -3, math.nan]), np.dtype(bool)).tolist() == [False, False, True, True, True]
    assert to(jnp.array([0, 256]), np.dtype(bool)).tolist() == [False, True]
    assert to(jnp.array([True, False]), np.dtype("float16")).tolist() == [1, 0]


@pytest.mark.parametrize("source", FLOATS)
def test_nan_and_infinities_are_kept(source):
    assert_casts_exactly(torch.tensor([math.nan, math.inf, -math.inf], dtype=source), FLOATS)


def test_half_types_round_as_in_pytorch():
    ties, overflow, subnormal = [1 + 2**-11, 1 + 2**-8, 1 + 2**-11 + 2**-40], [65519.9, 65520], [3e-8, 6.1e-5, -1e-6]
    assert_casts_exactly(torch.tensor(ties + overflow + subnormal, dtype=torch.float64), FLOATS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_to_a_half_type_rounds_in_a_callers_jit(dtype):
    x = torch.linspace(-3, 3, 64).reshape(8, 8)

    def round_trip(x):
        return to(to(x, to_dtype(dtype)), np.dtype("float32")) @ jnp.eye(8)

    np.testing.assert_array_equal(jax.jit(round_trip)(x.numpy()), x.to(dtype).float())
    # What keeps the rounding on a GPU, whose compiler drops a pair of conversions.
    assert "reduce_precision" in jax.jit(round_trip).lower(x.numpy()).as_text()


def test_functional_forms_accept_any_placement():
    def casts(x, like):
        return (
            to_copy(x, dtype=torch.int32, non_blocking=True),
            to_copy(x, memory_format=torch.channels_last),
            x.to(like),
            x.type_as(like),
            x.to("cpu", torch.float64, copy=True),
            torch.ops.aten.copy(like.expand(2, 2, 3, 2, 2), x),
        )

    assert_matches_torch(casts, torch.linspace(-5, 5, 24).reshape(2, 3, 2, 2), torch.ones(1, dtype=torch.float16))


@pytest.mark.parametrize(
    "name", [pytest.param("e4m3fn", marks=needs_recent_torch), "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]
)
def test_float8_overflows_and_rounds_as_in_pytorch(name):
    def narrowed(x, count):
        dtype = getattr(torch, f"float8_{name}")
        stored = torch.ones_like(x, dtype=dtype).copy_(x)
        return [y.float() for y in (x.to(dtype), x.bfloat16().to(dtype), count.to(dtype), stored)]

    x = torch.tensor(
        [1.3, 1.5, -2, 247, 248, 440, 465, 2000, -9000, 61439, 61440, 3e38, torch.inf, -torch.inf, torch.nan]
    )
    assert_matches_torch(narrowed, x, torch.tensor([3, 500, 70000]))
