"""Linear layers and convolutions."""

import math

import jax
import numpy as np
import pytest

from exjax_kernels.native.layers.convolution import convolution, convolution_packing
from exjax_kernels.native.layers.depthwise import depthwise, depthwise_packing
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.linear import Layer, linear, linear_packing
from exjax_kernels.native.layers.transposed import transposed, transposed_packing
from tests.native import references
from tests.native.examples import examples
from tests.native.harness import assert_close, normal


def biased(sums, bias):
    return sums if bias is None else sums + bias


@examples(14)
def test_linear(draw):
    x = draw.array(*draw.sizes(draw.one_of(0, 1), 3), *draw.sizes(draw.one_of(1, 1, 1, 1, 0), 70), draw.size(150))
    depth, meeting = x.shape[-1], draw.one_of(1, 1, 2)
    widths = draw.sizes(draw.one_of(1, 1, 2, 3), 9 * draw.lanes)
    layers, expected = [], []
    with draw.running():
        packing = linear_packing(draw.cpu, [(width, depth) for width in widths] * meeting, gated=meeting == 2)
        for width in widths:
            weights = [draw.array(width, depth, scale=max(depth, 1) ** -0.5) for _ in range(meeting)]
            biases = [draw.optional(width) for _ in weights]
            epilogue, extras = draw.epilogue((*x.shape[:-1], width), meeting)
            layers.append(Layer(width, [packing.pack(weight) for weight in weights], biases, epilogue, extras))
            sums = [biased(references.product(x, weight.T), bias) for weight, bias in zip(weights, biases)]
            expected.append(references.epilogue(epilogue, *sums, *extras))
        results = linear(draw.cpu, x, layers, packing)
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


def draw_weight(draw, shape, depth, meets_zeros):
    """Whether padding times an infinity is NaN differs among PyTorch's own backends."""
    return draw.array(*shape, scale=max(depth, 1) ** -0.5, **{"specials": ()} if meets_zeros else {})


def check_convolution(draw, x, shape, geometry, function=convolution, choose=convolution_packing, first=False):
    weight = draw_weight(draw, shape, math.prod(shape[1:]), np.any(geometry.padding))
    bias = draw.optional(shape[0])
    sums = biased(references.convolution(x, weight, geometry), bias)
    epilogue, extras = draw.epilogue(sums.shape)
    with draw.running():
        packing = choose(draw.cpu, shape, geometry, channels_first=first)
        x = np.moveaxis(x, -1, 1) if first else x
        result = function(draw.cpu, x, packing.pack(weight), bias, shape, geometry, packing, epilogue, extras)
    assert_close(result, references.epilogue(epilogue, sums, *extras))


@examples(14)
def test_convolution(draw):
    groups = draw.one_of(1, 1, 2, 3)
    geometry, window, space = draw_geometry(draw, draw.one_of(1, 2, 2, 2, 3), groups)
    x = draw.array(draw.size(3), *space, groups * (inputs := draw.size(40)))
    shape = groups * draw.size(5 * draw.lanes), inputs, *window
    check_convolution(draw, x, shape, geometry, first=draw.one_of(False, False, True))


@examples(4)
def test_wide_three_by_three_convolution(draw):
    """These are large enough for Winograd's algorithm, more often than not."""
    geometry = Geometry((1, 1), tuple((draw.one_of(1, 0, 2), draw.one_of(1, 0, 2)) for _ in range(2)), (1, 1))
    x = draw.array(draw.integer(1, 2), draw.integer(19, 26), draw.integer(19, 26), draw.one_of(64, 48, 80, 96, 72))
    check_convolution(draw, x, (draw.size(100, 1) + 31, x.shape[-1], 3, 3), geometry)


@examples(10)
def test_depthwise(draw):
    channels, rank = draw.size(4 * draw.lanes, 1), draw.one_of(1, 2, 2)
    geometry, window, space = draw_geometry(draw, rank, channels, draw.one_of(3, 7, 9 if rank == 2 else 33))
    x = draw.array(draw.size(3), *space[:-1], space[-1] + draw.one_of(0, 17), channels)
    shape = channels * draw.one_of(1, 1, 1, 2), 1, *window
    check_convolution(draw, x, shape, geometry, depthwise, lambda cpu, shape, *_, **__: depthwise_packing(cpu, shape))


@examples(8)
def test_transposed(draw):
    groups, rank = draw.one_of(1, 1, 2, 3), draw.one_of(1, 2, 2)
    geometry, window, _ = draw_geometry(draw, rank, groups)
    more = [draw.integer(0, max(pair) - 1) for pair in zip(geometry.stride, geometry.dilation)]
    x = draw.array(draw.size(3), *draw.sizes(rank, 30 if rank == 1 else 8, 1), groups * draw.size(40))
    shape = x.shape[-1], draw.size(5 * draw.lanes), *window
    weight, bias = (
        draw_weight(draw, shape, shape[0] // groups * math.prod(window), True),
        draw.optional(groups * shape[1]),
    )
    sums = biased(references.transposed(x, weight, geometry, more), bias)
    epilogue, extras = draw.epilogue(sums.shape)
    with draw.running():
        packing = transposed_packing(draw.cpu, shape, geometry)
        packed = packing.pack(weight)
        result = transposed(draw.cpu, x, packed, bias, shape, geometry, packing, epilogue, extras, output_padding=more)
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
    packed = packing.pack(weight)
    traced, unpacked = jax.jit(lambda weight: (array := packing.pack(weight), packing.unpack(array, shape)))(weight)
    assert packed.shape == packing.array_shape(shape)
    for actual, expected in [(traced, packed), (unpacked, weight), (packing.unpack(packed, shape), weight)]:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("first", [False, True])
def test_a_convolution_of_no_channels_gives_its_bias(machine, first):
    geometry, weight, bias = Geometry((1,), ((0, 0),), (1,)), normal(5, 0, 2), normal(5)
    with machine.running():
        packing = convolution_packing(machine.cpu, weight.shape, geometry, channels_first=first)
        x = normal(1, 0, 4) if first else normal(1, 4, 0)
        result = convolution(machine.cpu, x, packing.pack(weight), bias, weight.shape, geometry, packing)
    assert_close(result, np.broadcast_to(bias, (1, 3, 5)))
