"""Linear layers and convolutions on floats, with weights of every format."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from exjax_kernels.native.gemm.microkernels.base import FLOAT32
from exjax_kernels.native.gemm.microkernels.rounded import Rounded
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.depthwise import DepthwiseConvolution, depthwise_packing
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.native.layers.transposed import TransposedConvolution, transposed_packing
from exjax_kernels.xla.quantized.narrow import round_groups
from tests.native import references
from tests.native.examples import examples
from tests.native.formats import BFLOAT16, draw_for_filter, draw_for_matrix, draw_weight, packed
from tests.native.harness import assert_close, normal

FILTER_FORMATS = "float32", "narrow"
round_input = jax.jit(round_groups, static_argnums=(1, 2))


def biased(sums, bias):
    return sums if bias is None else sums + bias.astype(np.float32)


def draw_input(draw, microkernel, format, *shape):
    """An input, any scales that come with its rows, and the floats that the microkernel will take it for."""
    x = draw.array(*shape)
    if format == "bfloat16 pairs":
        return x, None, x.astype(BFLOAT16).astype(np.float32)
    if not isinstance(microkernel, Rounded):
        return x, None, x
    if not microkernel.has_input_scales:
        return x, None, np.asarray(round_input(x, microkernel.input_bits, microkernel.input_group))
    scales = draw.rng.uniform(0.01, 0.02, (*shape[:-1], 1)).astype(np.float32)
    x = np.rint(np.where(np.isinf(x), np.nan, x) * 60) * scales
    return x, scales, x


@examples(7, over=["float32", "narrow", "bfloat16 pairs", "rounded int8", "rounded int4"])
def test_linear(draw, format):
    check_linear(draw, format)


@examples(2, over=["halves", "2 bits", "3 bits", "4 bits", "5 bits", "6 bits"])
def test_linear_in_the_formats_of_checkpoints(draw, format):
    check_linear(draw, format)


def check_linear(draw, format):
    rows = (*draw.sizes(draw.one_of(0, 1), 3), *draw.sizes(draw.one_of(1, 1, 1, 1, 0), draw.one_of(70, 10)))
    widths, products = draw.sizes(draw.one_of(1, 1, 2, 3), 9 * draw.lanes), draw.one_of(1, 1, 2)
    layers, expected = [], []
    with draw.running():
        microkernel, depth = draw_for_matrix(draw, format)
        x, input_scales, floats = draw_input(draw, microkernel, format, *rows, depth)
        packing = linear_packing(draw.cpu, [(width, depth) for width in widths] * products, gated=products == 2)
        for width in widths:
            weights = [draw_weight(draw, microkernel, (width, depth)) for _ in range(products)]
            bias_dtype = draw.one_of(np.float32, BFLOAT16)
            biases = [draw.array(width).astype(bias_dtype) if draw.flag() else None for _ in weights]
            epilogue, extras = draw.epilogue((*rows, width), products)
            arrays = [packed(microkernel, packing, arrays) for arrays, _ in weights]
            layers.append(LinearLayer(width, arrays, Finish(biases, epilogue, extras)))
            sums = [biased(references.product(floats, weight.T), bias) for (_, weight), bias in zip(weights, biases)]
            expected.append(references.epilogue(epilogue, *sums, *extras))
        results = LinearLayers(layers, packing, microkernel, input_scales)(draw.cpu, x)
    for result, reference in zip(results, expected, strict=True):
        assert_close(result, reference)


def draw_geometry(draw, rank, groups, widest=4):
    """With a window, and the sizes of an input that most often fits it."""
    window = tuple(draw.integer(1, widest) for _ in range(rank))
    stride, dilation = (tuple(draw.one_of(1, 1, 1, 2, 2, 3, 5) for _ in window) for _ in range(2))
    is_padded = draw.one_of(False, True, True)
    padding = tuple(tuple(draw.one_of(0, 1, taps // 2, taps + 1) * is_padded for _ in range(2)) for taps in window)
    sizes = zip(window, dilation, padding, draw.sizes(rank, {1: 50, 2: 12, 3: 4}[rank]))
    space = tuple(max(0, (taps - 1) * gap - sum(pads)) + size for taps, gap, pads, size in sizes)
    return Geometry(stride, padding, dilation, groups), window, space


def check_convolution(draw, format, x, shape, geometry, first=False, kind=DenseConvolution):
    microkernel = draw_for_filter(draw, format, math.prod(shape[1:]))
    arrays, weight = draw_weight(draw, microkernel, shape, np.any(geometry.padding))
    bias = draw.optional(shape[0])
    sums = biased(references.convolution(x, weight, geometry), bias)
    epilogue, extras = draw.epilogue(sums.shape)
    finish = Finish([bias], epilogue, extras)
    with draw.running() as kernels:
        if kind is DepthwiseConvolution:
            packing = depthwise_packing(draw.cpu, shape)
        else:
            packing = convolution_packing(draw.cpu, shape, geometry, channels_first=first)
        x, arrays = np.moveaxis(x, -1, 1) if first else x, packed(microkernel, packing, arrays)
        result = kind(arrays, finish, shape, geometry, packing, microkernel)(draw.cpu, x)
    assert len(kernels) <= 1
    assert_close(result, references.epilogue(epilogue, sums, *extras))


@examples(10, over=FILTER_FORMATS)
def test_convolution(draw, format):
    groups = draw.one_of(1, 1, 2, 3)
    geometry, window, space = draw_geometry(draw, draw.one_of(1, 2, 2, 2, 3), groups)
    x = draw.array(draw.size(3), *space, groups * (inputs := draw.size(40)))
    shape = groups * draw.size(5 * draw.lanes), inputs, *window
    check_convolution(draw, format, x, shape, geometry, first=draw.one_of(False, False, True))


@examples(3, over=FILTER_FORMATS)
def test_wide_three_by_three_convolution(draw, format):
    """These are large enough for Winograd's algorithm, more often than not."""
    geometry = Geometry((1, 1), tuple((draw.one_of(1, 0, 2), draw.one_of(1, 0, 2)) for _ in range(2)), (1, 1))
    x = draw.array(draw.integer(1, 2), draw.integer(19, 26), draw.integer(19, 26), draw.one_of(64, 48, 80, 96, 72))
    check_convolution(draw, format, x, (draw.size(100, 1) + 31, x.shape[-1], 3, 3), geometry)


@examples(7, over=FILTER_FORMATS)
def test_depthwise(draw, format):
    channels, rank = draw.size(4 * draw.lanes, 1), draw.one_of(1, 2, 2)
    geometry, window, space = draw_geometry(draw, rank, channels, draw.one_of(3, 7, 9 if rank == 2 else 33))
    x = draw.array(draw.size(3), *space[:-1], space[-1] + draw.one_of(0, 17), channels)
    shape = channels * draw.one_of(1, 1, 1, 2), 1, *window
    check_convolution(draw, format, x, shape, geometry, kind=DepthwiseConvolution)


@examples(6, over=FILTER_FORMATS)
def test_transposed(draw, format):
    groups, rank = draw.one_of(1, 1, 2, 3), draw.one_of(1, 2, 2)
    geometry, window, _ = draw_geometry(draw, rank, groups)
    more = [draw.integer(0, max(pair) - 1) for pair in zip(geometry.stride, geometry.dilation)]
    inputs, outputs = draw.size(40), draw.size(5 * draw.lanes)
    x = draw.array(draw.size(3), *draw.sizes(rank, 30 if rank == 1 else 8, 1), groups * inputs)
    shape, microkernel = (groups * inputs, outputs, *window), draw_for_filter(draw, format, inputs * math.prod(window))
    arrays, by_output = draw_weight(draw, microkernel, (groups * outputs, inputs, *window), meets_zeros=True)
    weight = by_output.reshape(groups, outputs, inputs, *window).swapaxes(1, 2).reshape(shape)
    bias = draw.optional(groups * outputs)
    sums = biased(references.transposed(x, weight, geometry, more), bias)
    epilogue, extras = draw.epilogue(sums.shape)
    finish = Finish([bias], epilogue, extras)
    with draw.running():
        packing = transposed_packing(draw.cpu, shape, geometry)
        arrays = packed(microkernel, packing, [weight] if microkernel == FLOAT32 else arrays)
        geometry = replace(geometry, output_padding=tuple(more))
        result = TransposedConvolution(arrays, finish, shape, geometry, packing, microkernel)(draw.cpu, x)
    assert_close(result, references.epilogue(epilogue, sums, *extras))


@examples(5)
def test_packing_is_undone_and_the_same_in_numpy_and_jax(draw):
    groups, window = draw.integer(1, 3), draw.sizes(draw.integer(0, 2), 3, 1)
    shape = groups * draw.size(40), draw.size(40), *window
    geometry = Geometry((1,) * len(window), ((0, 0),) * len(window), (1,) * len(window), groups)
    with draw.running():
        packing = draw.one_of(
            convolution_packing(draw.cpu, shape, geometry),
            convolution_packing(draw.cpu, shape, geometry, channels_first=True),
            transposed_packing(draw.cpu, shape, geometry),
            linear_packing(draw.cpu, [shape]),
            depthwise_packing(draw.cpu, shape),
        )
    weight = draw.array(*shape)
    array = packing.pack(weight)
    traced, unpacked = jax.jit(lambda weight: (array := packing.pack(weight), packing.unpack(array, shape)))(weight)
    assert array.shape == packing.array_shape(shape)
    for actual, expected in [(traced, array), (unpacked, weight), (packing.unpack(array, shape), weight)]:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("first", [False, True])
def test_a_convolution_of_no_channels_gives_its_bias(machine, first):
    geometry, weight, bias = Geometry((1,), ((0, 0),), (1,)), normal(5, 0, 2), normal(5)
    with machine.running():
        packing = convolution_packing(machine.cpu, weight.shape, geometry, channels_first=first)
        x = normal(1, 0, 4) if first else normal(1, 4, 0)
        result = DenseConvolution(packing.pack(weight), Finish([bias]), weight.shape, geometry, packing)(machine.cpu, x)
    assert_close(result, np.broadcast_to(bias, (1, 3, 5)))
