"""The type that says how integers stand for real numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax_ir.errors import SpecViolationError
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.quantization import DEQUANTIZE, Quantization, pack_int4, unpack
from exjax_ir.types import TensorType

INT4 = Quantization(np.int8, 4).with_tables((1, 32), np.ones(1, jnp.bfloat16), None)


def test_its_text():
    assert str(INT4) == "int4<block=[1, 32], scales=bfloat16>"
    fixed = Quantization(np.uint8, limits=(3, 255), scale=0.5, zero_point=3)
    assert str(fixed) == "uint8<scale=0.5, zero_point=3, limits=[3, 255]>"


def test_the_shapes_of_a_packed_matrix():
    assert (INT4.limits, INT4.stored_dtype) == ((-8, 7), np.uint8)
    assert INT4.counts(INT4.unpacked_shape((5, 64))) == (5, 4)


@pytest.mark.parametrize("fields", [{"bits": 7}, {"limits": (1,)}, {"block": (1, 0)}, {"offset_dtype": np.float16}])
def test_an_impossible_one_is_refused(fields):
    with pytest.raises(SpecViolationError):
        Quantization(np.int8, **fields)


def test_the_earlier_integer_takes_the_high_half_of_a_byte():
    integers = np.array([[-8, 7, 0, -1]], np.int8)
    assert pack_int4(integers).tolist() == [[0x0F, 0x87]]
    np.testing.assert_array_equal(unpack(pack_int4(integers), 4), integers, strict=True)


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_other_widths_are_a_little_endian_stream_of_bits(dtype, bits):
    quantization = Quantization(dtype, bits)
    low, high = quantization.limits
    integers = np.random.default_rng(0).integers(low, high + 1, (3, 40), dtype)
    packed = quantization.pack(integers)
    stream = np.unpackbits((integers - low).astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    np.testing.assert_array_equal(packed, np.packbits(stream.reshape(3, -1), axis=-1, bitorder="little"), strict=True)
    np.testing.assert_array_equal(quantization.unpack(packed), integers, strict=True)
    np.testing.assert_array_equal(jax.jit(quantization.unpack)(packed), integers, strict=True)
    np.testing.assert_array_equal(jax.jit(quantization.pack)(integers), packed, strict=True)
    assert quantization.unpacked_shape(packed.shape) == integers.shape


def test_a_node_must_have_the_tables_that_its_quantization_names():
    b = GraphBuilder()
    packed, scales = b.add_input("w", TensorType(np.uint8, (2, 16))), b.add_input("s", TensorType(np.float32, (2, 1)))
    with pytest.raises(SpecViolationError, match="the scales and zero points that it names"):
        b.add(DEQUANTIZE, TensorType(np.float32, (2, 32)), input=packed, quantization=INT4, dtype=None, scales=scales)
