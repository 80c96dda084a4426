"""Layers, pools and pointwise ops on bytes, against exact sums and the JAX kernels."""

import math
from unittest import mock

import numpy as np
import pytest

from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, Quantization
from exjax_kernels.native.gemm.byte_steps import ADD, BYTES
from exjax_kernels.native.gemm.epilogue import Epilogue, Step
from exjax_kernels.native.gemm.microkernels.screened import byte_microkernel
from exjax_kernels.native.gemm.store import Finish, Scaling
from exjax_kernels.native.layers import pooling
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.depthwise import DepthwiseConvolution, depthwise_packing
from exjax_kernels.native.layers.elementwise import elementwise
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.native.layers.winograd.integers import ByteWinograd
from exjax_kernels.native.runtime import cpu
from exjax_kernels.registry import default_registry
from exjax_kernels.xla.quantized.layers import finish
from tests.native import references
from tests.native.examples import examples
from tests.native.harness import TARGETS, assembly, intercept
from tests.native.test_products import draw_geometry

NAMES = "scale", "zero_point", "quant_min", "quant_max"
FLOAT32 = np.dtype(np.float32)
_CHUNK = 4096


def draw_bytes(draw, dtype, *shape):
    """Sometimes only the ends of the range, whose products would saturate in 16 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = draw.rng.choice([low, high], shape) if draw.flag() else draw.rng.integers(low, high + 1, shape)
    return np.asarray(values, dtype)


def draw_input(draw, *shape):
    """Bytes and their zero point. Some are as near it as a model's, so that runs of all lengths pass a screen."""
    quantization = draw_quantization(draw)
    zero_point, dtype = quantization.zero_point, quantization.dtype
    spread = draw.one_of(0, 2, 10, 30)
    near = np.rint(draw.rng.laplace(zero_point, spread, shape)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_far = draw.rng.random(shape) < (0.01 if spread else 1)
    return np.where(is_far, draw_bytes(draw, dtype, *shape), near.astype(dtype)), zero_point


def draw_quantization(draw, dtype=None):
    """A scale that is a power of two makes many ties."""
    dtype = dtype or draw.one_of(*BYTES)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    zero_point = low + draw.one_of(0, 128, 11, 255)
    bounds = draw.one_of((low, high), (low, high), (min(zero_point, high - 60), high - 9))
    return Quantization(dtype, limits=bounds, scale=draw.one_of(0.5, 0.031, 0.1), zero_point=zero_point)


def step(op, input, quantization):
    dtype = [("dtype", FLOAT32)] if op == DEQUANTIZE else []
    return Step(op, (("input", input),), (("quantization", quantization), *dtype))


def spelled_out(prefix, quantization):
    numbers = quantization.scale, quantization.zero_point, *quantization.limits
    return [(f"{prefix}_{name}", number) for name, number in zip(NAMES, numbers)]


def draw_epilogue(draw, shape, quantization):
    """After a result in bytes, or in floats: nothing; or a residual, and then perhaps bytes."""
    if draw.flag():
        return Epilogue(), []
    other, out = (draw_quantization(draw, quantization and quantization.dtype) for _ in range(2))
    residual = draw_bytes(draw, other.dtype, *draw.one_of(shape, shape[-1:], (*shape[:-1], 1)))
    if quantization:
        total = Step(
            ADD,
            (("a", 0), ("b", 1)),
            (*spelled_out("a", quantization), *spelled_out("b", other), *spelled_out("out", out)),
        )
        return Epilogue(2, (total,), 2, out.dtype), [residual]
    steps = step(DEQUANTIZE, 1, other), Step("aten.add.Tensor", (("other", 2), ("self", 0)))
    if draw.flag():
        return Epilogue(2, steps, 3), [residual]
    return Epilogue(2, (*steps, step(QUANTIZE, 3, out)), 4, out.dtype), [residual]


def by_chunks(function, *arrays):
    """Of one size, so that XLA compiles each op once."""
    arrays = np.broadcast_arrays(*arrays)
    flat = [np.resize(array, (array.size // _CHUNK + 1, _CHUNK)) for array in arrays]
    return np.concatenate([function(*chunk) for chunk in zip(*flat)])[: arrays[0].size].reshape(arrays[0].shape)


def in_jax(epilogue, *values):
    values = list(values)
    for each in epilogue.steps:
        arguments = dict(each.constants) | {name: values[number] for name, number in each.values}
        values.append(default_registry.get_op_function(each.op)(**arguments))
    return values[epilogue.output]


def check_layer(draw, x, zero_point, weight, sums, run, per_row=False):
    """Scales have few bits, so their products with sums are exact, whether or not the bias is added in one go."""
    channels, depth = len(weight), math.prod(weight.shape[1:])
    scale = draw.one_of(1.0, 0.25)
    if per_row:  # such a zero point may even lie outside the bytes' range
        shape = draw.one_of((*x.shape[:-1], 1), (1,))
        scale = np.float32(0.5 ** draw.rng.integers(3, size=shape))
        zero_point = np.float32(zero_point + draw.rng.integers(-3, 4, shape))
    totals = sums(x.astype(np.float64) - zero_point, weight).astype(np.int32)
    scales = np.float32(0.5 ** (draw.rng.integers(8, 11, channels) + depth.bit_length() // 2))
    bias, output = draw.array(channels, specials=()), draw_quantization(draw) if draw.flag() else None
    epilogue, extras = draw_epilogue(draw, totals.shape, output)
    scaling = Scaling(scales, weight.reshape(channels, depth).sum(1, np.int32), scale, zero_point)
    terms = Finish([bias], epilogue.after_requantizing(output) if output else epilogue, extras, scaling)
    with draw.running(**draw.one_of({}, {}, {"byte_dot": ""})):
        result = run(terms)

    def reference(totals, scales, bias, *extras):
        return in_jax(epilogue, finish(totals, scales, bias, output), *extras)

    np.testing.assert_array_equal(result, by_chunks(reference, totals, scales * scale, bias, *extras), strict=True)


def run_linear(processor, x, weight, finish):
    packing = linear_packing(processor, [weight.shape])
    microkernel = byte_microkernel(processor, x.dtype, finish.scaling.zero_point)
    layer = LinearLayer(len(weight), [pack(microkernel, packing, weight)], finish)
    return LinearLayers([layer], packing, microkernel)(processor, x)[0]


def run_convolution(processor, x, weight, finish, geometry):
    packing = convolution_packing(processor, weight.shape, geometry)
    microkernel = byte_microkernel(processor, x.dtype, finish.scaling.zero_point)
    packed = pack(microkernel, packing, weight)
    return DenseConvolution(packed, finish, weight.shape, geometry, packing, microkernel)(processor, x)


def run_depthwise(processor, x, weight, finish, geometry):
    packing = depthwise_packing(processor, weight.shape, on_bytes=True)
    return DepthwiseConvolution(packing.pack(weight), finish, weight.shape, geometry, packing)(processor, x)


def pack(microkernel, packing, weight):
    (layout,) = microkernel.packings(packing)
    np.testing.assert_array_equal(layout.unpack(packed := layout.pack(weight), weight.shape), weight)
    return packed


@examples(10)
def test_linear(draw):
    rows = (*draw.sizes(draw.one_of(0, 1), 3), *draw.sizes(draw.one_of(1, 1, 1, 1, 0), 120))
    x, zero_point = draw_input(draw, *rows, draw.size(300, least=1))
    weight = draw_bytes(draw, np.int8, draw.size(12 * draw.lanes, least=1), x.shape[-1])

    def run(terms):
        return run_linear(draw.cpu, x, weight, terms)

    check_layer(draw, x, zero_point, weight, lambda x, w: references.product(x, w.T), run, per_row=draw.flag())


@pytest.mark.parametrize("zero_point", [-128, 0])
@pytest.mark.parametrize("apart", [1, 4, 12, 28])
def test_sums_at_the_edge_of_16_bits_are_exact(machine, zero_point, apart):
    """Pairs of values in one run, whose sum just passes the screen or just fails it, against the extreme weights."""
    totals = (
        [total * sign for total in (127, 128, 129) for sign in (1, -1)] if zero_point == 0 else [256, 257, 258, 259]
    )
    x = np.full((8 * len(totals), 64), zero_point)
    for row, total in zip(x[3::8], totals):  # in rows that do not choose the length of runs
        row[[0, apart]] += total // 2, total - total // 2
    weight, ones = np.int8([[-128] * 64, [127] * 64]), np.ones(2, np.float32)
    with machine.running():
        terms = Finish(scaling=Scaling(ones, weight.sum(1, np.int32), 1.0, zero_point))
        result = run_linear(machine.cpu, x.astype(np.int8), weight, terms)
    np.testing.assert_array_equal(result, (x - zero_point) @ weight.T)


def check_convolution(draw, x, zero_point, shape, geometry, function=run_convolution):
    weight = draw_bytes(draw, np.int8, *shape)

    def run(terms):
        return function(draw.cpu, x, weight, terms, geometry)

    check_layer(draw, x, zero_point, weight, lambda x, w: references.convolution(x, w, geometry), run)


@examples(10)
def test_convolution(draw):
    groups = draw.one_of(1, 1, 2, 3)
    geometry, window, space = draw_geometry(draw, draw.one_of(1, 2, 2, 2, 3), groups)
    x, zero_point = draw_input(draw, draw.size(3), *space, groups * (inputs := draw.size(40, least=1)))
    shape = groups * draw.size(5 * draw.lanes, least=1), inputs, *window

    check_convolution(draw, x, zero_point, shape, geometry)


@examples(4)
def test_winograd(draw):
    padding = tuple((draw.integer(0, 2), draw.integer(0, 2)) for _ in range(2))
    channels = 4 * draw.one_of(draw.lanes, draw.lanes + 3, 57)
    x, zero_point = draw_input(draw, draw.integer(1, 2), draw.integer(3, 14), draw.one_of(3, 6, 9, 41), channels)
    shape, geometry = (draw.size(3 * draw.lanes, least=1), channels, 3, 3), Geometry((1, 1), padding, (1, 1))

    with mock.patch.object(ByteWinograd, "pays", True):
        check_convolution(draw, x, zero_point, shape, geometry)


@pytest.mark.parametrize("channels", [224, 228, 448])
@pytest.mark.parametrize("machine", TARGETS[:1], indirect=True)
def test_winograd_holds_the_largest_sums(machine, channels):
    """Of the lowest values, and of the signs that make a transformed patch largest."""
    signs, ones = np.array([1, 1, -1, -1, 1, 1]), np.ones(2, np.float32)
    patches = np.int8([np.full((6, 6), -128), np.where(np.outer(signs, signs) > 0, -128, 127)])
    x, weight = patches[..., None].repeat(channels, -1), np.int8([-128, 127]).repeat(9 * channels).reshape(2, -1, 3, 3)
    terms, geometry = Finish(scaling=Scaling(ones, np.int32(ones), 1.0, 0)), Geometry((1, 1), ((0, 0),) * 2, (1, 1))
    with machine.running(), mock.patch.object(ByteWinograd, "pays", True):
        result = run_convolution(machine.cpu, x, weight, terms, geometry)
    np.testing.assert_array_equal(result, np.float32(references.convolution(x, weight, geometry)))


@examples(6)
def test_depthwise(draw):
    channels = draw.size(draw.one_of(5, 20) * draw.lanes, least=1)
    rank, widest = draw.one_of((2, 3), (2, 7), (1, 40), (3, 3))
    geometry, window, space = draw_geometry(draw, rank, channels, widest)
    x, zero_point = draw_input(draw, draw.size(2), *space, channels)
    shape = channels * draw.one_of(1, 1, 2), 1, *window
    check_convolution(draw, x, zero_point, shape, geometry, run_depthwise)


@examples(5)
def test_quantize_and_dequantize(draw):
    quantization, size = draw_quantization(draw), draw.size(200, least=1)
    x = np.float32(np.round(draw.array(size, scale=100) * 4) / 4 * quantization.scale)
    x[:1] = draw.one_of(1e30, -1e30, np.nan)
    there = Epilogue(1, (step(QUANTIZE, 0, quantization),), 1, quantization.dtype)
    back = Epilogue(1, (step(DEQUANTIZE, 0, quantization),), 1)
    for epilogue in (there, back):
        with draw.running():
            result = elementwise(draw.cpu, x, epilogue)
        x = by_chunks(lambda x, epilogue=epilogue: in_jax(epilogue, x), x)
        np.testing.assert_array_equal(result, x, strict=True)


@examples(3)
def test_max_pool(draw):
    x = draw_bytes(draw, draw.one_of(*BYTES), 2, draw.integer(3, 7), draw.integer(3, 7), draw.size(80, least=1))
    window = (3,), (draw.integer(1, 2),), (draw.integer(0, 1),), (1,), draw.flag()
    with draw.running():
        result, floats = (
            pooling.max_pool(draw.cpu, x, *window),
            pooling.max_pool(draw.cpu, x.astype(np.float32), *window),
        )
    np.testing.assert_array_equal(result, floats.astype(x.dtype), strict=True)


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [(cpu.AVX2, "vpmaddubsw"), (cpu.AVX_VNNI, "vpdpbusd"), (cpu.AVX512_VNNI, "vpdpbusd"), (cpu.NEON_DOT, "sdot")],
)
def test_each_processor_multiplies_with_its_own_instruction(processor, instruction):
    x, weight, ones = np.zeros((1, 9, 9, 32), np.int8), np.zeros((64, 32, 3, 3), np.int8), np.ones(64, np.float32)
    terms, geometry = Finish(scaling=Scaling(ones, np.int32(ones), 1.0, 3)), Geometry((2, 2), ((1, 1),) * 2, (1, 1))
    with intercept(lambda kernel, *_: [assembly(kernel)]):
        text = run_convolution(processor, x, weight, terms, geometry)
    assert instruction in text
