"""Linear layers with int8, int4 and bfloat16 weights."""

import math
import weakref
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax_ir.quantization import Quantization
from exjax_kernels.native.gemm.narrow import arithmetic
from exjax_kernels.native.gemm.narrow.packing import Format
from exjax_kernels.native.gemm.narrow.product import NarrowProduct
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.store import Output
from exjax_kernels.native.layers.linear import Layer
from exjax_kernels.native.layers.narrow_filters import matrix_packing, widen
from exjax_kernels.native.layers.narrow_linear import narrow_linear, plan
from exjax_kernels.native.runtime import cpu, jit
from exjax_kernels.native.runtime.memory import aligned_zeros
from exjax_kernels.xla.quantized.affine import dequantize
from exjax_kernels.xla.quantized.narrow import round_groups
from tests.native import references
from tests.native.examples import examples
from tests.native.harness import assert_close, assert_same_bits, normal

BFLOAT16 = np.dtype(jnp.bfloat16)
rounded = jax.jit(round_groups, static_argnums=(1, 2))


@jax.jit
def as_floats(weight, scales, zero_points):
    quantization = Quantization(np.int8, 4) if weight.dtype == np.uint8 else Quantization(weight.dtype)
    if scales is not None:
        group = quantization.unpacked_shape(weight.shape)[1] // scales.shape[1]
        quantization = quantization.with_tables((1, group), scales, zero_points)
    return dequantize(weight, quantization, np.float32, scales, zero_points)


def draw_format(draw, kind):
    """With a depth that fits it."""
    if kind == "bfloat16":
        return Format(BFLOAT16), draw.size(200, 1)
    groups, dtypes = draw.one_of(1, 2, 5), (np.float32, BFLOAT16, np.float16)
    depth = groups * draw.one_of(32, 16, 64, 96, 128) if groups > 1 else draw.size(200, 1)
    zero_points = draw.one_of(None, np.dtype(np.int8), np.dtype(np.float32))
    dtype, depth = (np.uint8, depth + depth % 2) if kind == "int4" else (np.int8, depth)
    return Format(np.dtype(dtype), np.dtype(draw.one_of(*dtypes)), zero_points, groups), depth


def random_weight(rng, format, columns, depth):
    """With its scales and zero points. Its values are about `depth ** -0.5`."""
    if format.scales is None:
        return (rng.standard_normal((columns, depth)) * depth**-0.5).astype(BFLOAT16), None, None
    weight = rng.integers(0, 256, (columns, depth * format.bits // 8), np.uint8).view(format.dtype)
    scales = rng.uniform(-1, 1, (columns, format.groups)) * 2.0 ** (3 - format.bits) * depth**-0.5
    zero_points = format.zero_points and rng.uniform(-8, 8, scales.shape).astype(format.zero_points)
    return weight, scales.astype(format.scales), zero_points


def packed(chosen, weights):
    parameters = [None if array is None else chosen.parameters.pack(array) for _, *rest in weights for array in rest]
    return [chosen.weights.pack(weight) for weight, *_ in weights], parameters


def check_layers(draw, kind, bits):
    format, depth = draw_format(draw, kind)
    x = draw.array(*draw.sizes(draw.one_of(0, 1), 3), draw.one_of(1, draw.size(10), draw.size(90)), depth)
    widths, meeting = draw.sizes(draw.one_of(1, 1, 2, 3), 9 * draw.lanes), draw.one_of(1, 1, 2)
    group = draw.one_of(*(size for size in (32, 16, 64) if format.groups == 1 or depth // format.groups % size == 0))
    steps = None
    if bits == 16 and draw.one_of(False, False, True):
        steps = draw.rng.uniform(0.01, 0.02, (*x.shape[:-1], 1)).astype(np.float32)
        x = np.rint(np.where(np.isinf(x), np.nan, x) * 60) * steps
    if kind == "bfloat16":  # which some processors round it to
        x = x.astype(BFLOAT16).astype(np.float32)
    inputs = np.asarray(rounded(x, bits, group)) if bits and steps is None else x
    layers, parameters, expected = [], [], []
    with draw.running():
        chosen = plan(draw.cpu, format, widths, depth, bits, group if bits else 0)
        for width in widths:
            weights = [random_weight(draw.rng, format, width, depth) for _ in range(meeting)]
            biases = [
                draw.array(width).astype(format.dtype if format.scales is None else np.float32) if draw.flag() else None
                for _ in weights
            ]
            epilogue, extras = draw.epilogue((*x.shape[:-1], width), meeting)
            words, more = packed(chosen, weights)
            layers.append(Layer(width, words, biases, epilogue, extras))
            parameters += more
            sums = [references.product(inputs, np.asarray(as_floats(*weight)).T) for weight in weights]
            sums = [total if bias is None else total + bias.astype(np.float32) for total, bias in zip(sums, biases)]
            expected.append(references.epilogue(epilogue, *sums, *extras))
        results = narrow_linear(draw.cpu, x, layers, parameters, chosen, steps)
    for result, reference in zip(results, expected, strict=True):
        assert_close(result, reference)


@examples(6)
def test_on_floats(draw):
    check_layers(draw, draw.one_of("int8", "int4", "bfloat16"), None)


@examples(5)
def test_int8_on_rounded_inputs(draw):
    check_layers(draw, "int8", draw.one_of(16, 8))


@examples(5)
def test_int4_on_rounded_inputs(draw):
    check_layers(draw, "int4", draw.one_of(16, 8))


@examples(3)
def test_bfloat16_in_pairs(draw):
    with mock.patch.object(arithmetic, "gains_by_bfloat16", return_value=True):
        check_layers(draw, "bfloat16", None)


ZEN4 = replace(cpu.AVX512_VNNI, name="znver4", features=f"{cpu.AVX512_VNNI.features},+avx512bf16")
INT8, INT4 = (Format(np.dtype(dtype), BFLOAT16) for dtype in (np.int8, np.uint8))


@pytest.mark.parametrize(
    ("processor", "format", "bits", "instruction"),
    [
        (ZEN4, Format(BFLOAT16), None, "vdpbf16ps"),
        (ZEN4, INT8, 16, "vpdpwssd"),
        (cpu.AVX512_VNNI, INT8, 8, "vpdpbusd"),
        (cpu.AVX_VNNI, INT4, 16, "vpdpwssd"),
        (cpu.NEON_DOT, INT4, 16, "sdot"),
    ],
)
def test_each_processor_gets_its_instruction(processor, format, bits, instruction):
    output = Output((30, 64))
    kernel = NarrowProduct((30, 128), format, 2 * processor.lanes, 64, bits, False, (output,), cpu=processor)
    assert instruction in jit.assembly(kernel)


def run(machine, x, weight, bits):
    format = Format.of(*weight)
    with machine.running():
        chosen = plan(machine.cpu, format, [len(weight[0])], x.shape[-1], bits)
        words, parameters = packed(chosen, [weight])
        return narrow_linear(machine.cpu, x, [Layer(len(weight[0]), words, [None])], parameters, chosen)[0]


@pytest.mark.parametrize("bits", [8, 16])
def test_the_largest_sums_do_not_overflow(machine, bits):
    weight = np.int8([[127] * 256, [-128] * 256]), np.ones((2, 1), np.float32), None
    x = np.float32([[1] * 256, [-1] * 256, [0] * 256, [1e30] * 256])
    expected = x[:, :1].astype(np.float64) * 256 * [127, -128]
    np.testing.assert_allclose(run(machine, x, weight, bits), expected, rtol=1e-6)


@pytest.mark.parametrize("bits", [None, 16])
def test_a_row_has_the_same_bits_in_any_batch(machine, bits):
    format = Format(np.dtype(np.uint8), BFLOAT16, np.dtype(np.int8), groups=6)
    weight, x = random_weight(np.random.default_rng(0), format, 40, 192), normal(50, 192)
    assert_same_bits(run(machine, x, weight, bits)[-1:], run(machine, x[-1:], weight, bits))


@examples(3)
def test_packing_is_undone_and_the_same_in_numpy_and_jax(draw):
    format, depth = draw_format(draw, draw.one_of("int8", "int4", "bfloat16"))
    weight, _, _ = random_weight(draw.rng, format, draw.size(40, 1), depth)
    with draw.running():
        packing = plan(draw.cpu, format, [len(weight)], depth).weights
    array, rows = packing.pack(weight), np.array([[len(weight) - 1, 0]])
    assert array.shape == packing.array_shape(weight.shape)
    np.testing.assert_array_equal(jax.jit(packing.pack)(weight), array, strict=True)
    np.testing.assert_array_equal(packing.unpack(array, weight.shape), weight, strict=True)
    np.testing.assert_array_equal(packing.rows(array, rows, weight.shape), weight[rows], strict=True)


def test_packed_weights_share_a_block_only_while_they_live():
    first, second = (aligned_zeros((2**15 + 1,), BFLOAT16) for _ in range(2))
    assert first.ctypes.data % 64 == second.ctypes.data % 64 == 0
    first[:] = 1
    assert not second.any()
    large = [aligned_zeros((2**22,), np.dtype(np.int8)) for _ in range(16)]
    block = weakref.ref(large[-1].base)
    del large
    assert block() is None


@examples(5)
def test_a_filter_is_widened_into_its_packing(draw):
    groups, window, is_int4 = draw.one_of(1, 1, 3), draw.sizes(draw.integer(1, 2), 3, 1), draw.flag()
    scales = draw.one_of(1, 2)
    shape = groups * draw.size(5 * draw.lanes, 1), draw.size(9, 1) * scales * (1 + is_int4), *window
    format = Format(np.dtype(np.uint8 if is_int4 else np.int8), BFLOAT16, draw.one_of(None, np.dtype(np.int8)), scales)
    arrays = random_weight(draw.rng, format, shape[0], math.prod(shape[1:]))
    packing = Panels(draw.one_of(2 * draw.lanes, shape[0] // groups), groups, channels_first=draw.flag())
    with draw.running():
        parts = [None if array is None else matrix_packing(packing).pack(array) for array in arrays]
        result = widen(draw.cpu, parts, format, shape, packing, after=np.zeros(1, np.float32))
    np.testing.assert_array_equal(result, packing.pack(np.asarray(as_floats(*arrays)).reshape(shape)))
