"""Layers, pools and pointwise ops on bytes, against exact sums and the JAX kernels."""

import math

import numpy as np
import pytest

from exjax_kernels.native import cpu, jit, launch, pooling
from exjax_kernels.native.depthwise import depthwise_packing
from exjax_kernels.native.elementwise import elementwise
from exjax_kernels.native.epilogue import Epilogue, Step
from exjax_kernels.native.geometry import Geometry
from exjax_kernels.native.quantized import layers
from exjax_kernels.native.quantized.finish import Terms
from exjax_kernels.native.quantized.steps import ADD, BYTES, DEQUANTIZE, QUANTIZE
from exjax_kernels.registry import default_registry
from exjax_kernels.xla.quantized.layers import finish
from tests.native import references
from tests.native.examples import examples
from tests.native.test_products import draw_geometry

NAMES = "scale", "zero_point", "quant_min", "quant_max", "dtype"
FLOAT32 = np.dtype(np.float32)
_CHUNK = 4096


def draw_bytes(draw, dtype, *shape):
    """Sometimes only the ends of the range, whose products would saturate in 16 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = draw.rng.choice([low, high], shape) if draw.flag() else draw.rng.integers(low, high + 1, shape)
    return np.asarray(values, dtype)


def draw_grid(draw, dtype=None):
    """A scale that is a power of two makes many ties."""
    dtype = dtype or draw.one_of(*BYTES)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    zero_point = low + draw.one_of(0, 128, 21, 255)
    bounds = draw.one_of((low, high), (low, high), (min(zero_point, high - 60), high - 9))
    return draw.one_of(0.5, 0.031, 0.1), zero_point, *bounds, dtype


def step(op, values, grid, prefix=""):
    return Step(op, tuple(values.items()), tuple(zip((prefix + name for name in NAMES), grid)))


def draw_epilogue(draw, shape, grid):
    """After a result on `grid`, or in floats: nothing; or a residual, and then perhaps bytes."""
    if draw.flag():
        return Epilogue(), []
    other, out = (draw_grid(draw, grid and grid[-1]) for _ in range(2))
    residual = draw_bytes(draw, other[-1], *draw.one_of(shape, shape[-1:], (*shape[:-1], 1)))
    if grid:
        parts = [step(ADD, {}, each[:4], f"{name}_") for name, each in [("a", grid), ("b", other), ("out", out)]]
        total = Step(ADD, (("a", 0), ("b", 1)), tuple(pair for part in parts for pair in part.constants))
        return Epilogue(2, (total,), 2, out[-1]), [residual]
    steps = step(DEQUANTIZE, {"input": 1}, other), Step("aten.add.Tensor", (("other", 2), ("self", 0)))
    if draw.flag():
        return Epilogue(2, steps, 3), [residual]
    return Epilogue(2, (*steps, step(QUANTIZE, {"input": 3}, out)), 4, out[-1]), [residual]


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


def check_layer(draw, x, weight, sums, run, per_row=False):
    """Scales have few bits, so their products with sums are exact, whether or not the bias is added in one go."""
    channels, depth = len(weight), math.prod(weight.shape[1:])
    scale, zero_point = draw.one_of(1.0, 0.25), draw_grid(draw, x.dtype)[1]
    if per_row:
        shape = draw.one_of((*x.shape[:-1], 1), (1,))
        scale, zero_point = (
            np.float32(0.5 ** draw.rng.integers(3, size=shape)),
            np.float32(draw_bytes(draw, x.dtype, *shape)),
        )
    totals = sums(x.astype(np.float64) - zero_point, weight).astype(np.int32)
    scales = np.float32(0.5 ** (draw.rng.integers(8, 11, channels) + depth.bit_length() // 2))
    bias, output = draw.array(channels, specials=()), draw_grid(draw) if draw.flag() else None
    epilogue, extras = draw_epilogue(draw, totals.shape, output)
    terms = scales, weight.reshape(channels, depth).sum(1, np.int32), bias, scale, zero_point, output, epilogue, extras
    with draw.running():
        result = run(Terms(*terms))

    def reference(totals, scales, bias, *extras):
        return in_jax(epilogue, finish(totals, scales, bias, output), *extras)

    np.testing.assert_array_equal(result, by_chunks(reference, totals, scales * scale, bias, *extras), strict=True)


@examples(10)
def test_linear(draw):
    rows = (*draw.sizes(draw.one_of(0, 1), 3), *draw.sizes(draw.one_of(1, 1, 1, 1, 0), 120))
    x = draw_bytes(draw, draw.one_of(*BYTES), *rows, draw.size(300, least=1))
    weight = draw_bytes(draw, np.int8, draw.size(12 * draw.lanes, least=1), x.shape[-1])

    def run(terms):
        packing = layers.byte_packing(weight.shape)
        np.testing.assert_array_equal(packing.unpack(packing.pack(weight), weight.shape), weight)
        return layers.linear(x, packing.pack(weight), terms, packing)

    check_layer(draw, x, weight, lambda x, w: references.product(x, w.T), run, per_row=draw.flag())


def check_convolution(draw, x, shape, geometry, function, choose):
    weight = draw_bytes(draw, np.int8, *shape)

    def run(terms):
        packing = choose(shape)
        return function(x, packing.pack(weight), terms, shape, geometry, packing)

    check_layer(draw, x, weight, lambda x, w: references.convolution(x, w, geometry), run)


@examples(10)
def test_convolution(draw):
    groups = draw.one_of(1, 1, 2, 3)
    geometry, window, space = draw_geometry(draw, draw.one_of(1, 2, 2, 2, 3), groups)
    x = draw_bytes(draw, draw.one_of(*BYTES), draw.size(3), *space, groups * (inputs := draw.size(40, least=1)))
    shape = groups * draw.size(5 * draw.lanes, least=1), inputs, *window
    check_convolution(draw, x, shape, geometry, layers.convolution, lambda shape: layers.byte_packing(shape, groups))


@examples(6)
def test_depthwise(draw):
    channels = draw.size(4 * draw.lanes, least=1)
    geometry, window, space = draw_geometry(draw, draw.one_of(2, 2, 1), channels, widest=draw.one_of(3, 9))
    x = draw_bytes(draw, draw.one_of(*BYTES), draw.size(2), *space, channels)
    shape = channels * draw.one_of(1, 1, 2), 1, *window
    check_convolution(draw, x, shape, geometry, layers.depthwise, depthwise_packing)


@examples(5)
def test_quantize_and_dequantize(draw):
    grid, size = draw_grid(draw), draw.size(200, least=1)
    x = np.float32(np.round(draw.array(size, scale=100) * 4) / 4 * grid[0])
    x[:1] = draw.one_of(1e30, -1e30, np.nan)
    there = Epilogue(1, (step(QUANTIZE, {"input": 0}, grid),), 1, grid[-1])
    back = Epilogue(1, (step(DEQUANTIZE, {"input": 0}, grid),), 1)
    for epilogue in (there, back):
        with draw.running():
            result = elementwise(x, epilogue)
        x = by_chunks(lambda x, epilogue=epilogue: in_jax(epilogue, x), x)
        np.testing.assert_array_equal(result, x, strict=True)


@examples(3)
def test_max_pool(draw):
    x = draw_bytes(draw, draw.one_of(*BYTES), 2, draw.integer(3, 7), draw.integer(3, 7), draw.size(80, least=1))
    window = (3,), (draw.integer(1, 2),), (draw.integer(0, 1),), (1,), draw.flag()
    with draw.running():
        result, floats = pooling.max_pool(x, *window), pooling.max_pool(x.astype(np.float32), *window)
    np.testing.assert_array_equal(result, floats.astype(x.dtype), strict=True)


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [(cpu.AVX2, "vpmaddwd"), (cpu.AVX_VNNI, "vpdpbusd"), (cpu.AVX512_VNNI, "vpdpbusd"), (cpu.NEON_DOT, "sdot")],
)
def test_each_processor_multiplies_with_its_own_instruction(processor, instruction):
    x, weight, ones = np.zeros((1, 9, 9, 32), np.int8), np.zeros((64, 32, 3, 3), np.int8), np.ones(64, np.float32)
    terms, geometry = Terms(ones, ones.astype(np.int32), ones, 1.0, 3), Geometry((2, 2), ((1, 1),) * 2, (1, 1))
    with cpu.using(processor), launch.intercept(lambda kernel, *_: [jit.assembly(kernel)]):
        packing = layers.byte_packing(weight.shape)
        assembly = layers.convolution(x, packing.pack(weight), terms, weight.shape, geometry, packing)
    assert instruction in assembly
    assert "vpmaddubsw" not in assembly
