"""Convolutions that go line by line: a first layer, and an expansion with the convolutions after it."""

import math
from unittest import mock

import numpy as np
import pytest

from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers.convolution import DenseConvolution, convolution_packing
from exjax_kernels.native.layers.depthwise import DepthwiseConvolution, depthwise_packing
from exjax_kernels.native.layers.expansion import ConvolutionChain, Expansion
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.line_convolution import LineConvolution
from tests.native import references
from tests.native.examples import examples
from tests.native.formats import draw_for_filter, draw_weight, packed
from tests.native.harness import assert_close, normal
from tests.native.test_products import biased, draw_geometry

POINTWISE = Geometry((1, 1), ((0, 0), (0, 0)), (1, 1))


def draw_stage(draw, x, shape, geometry, packing, kind=DenseConvolution):
    """With its result, for an input that has its channels last."""
    format = draw.one_of("float32", "narrow")
    microkernel = draw_for_filter(draw, format, math.prod(shape[1:]))
    (arrays, weight), bias = draw_weight(draw, microkernel, shape, meets_zeros=True), draw.optional(shape[0])
    sums = biased(references.convolution(x, weight, geometry), bias)
    epilogue, extras = draw.epilogue(sums.shape)
    weights = packed(microkernel, packing, arrays)
    stage = kind(weights, Finish([bias], epilogue, extras), shape, geometry, packing, microkernel)
    return stage, references.epilogue(epilogue, sums, *extras)


def draw_first(draw, space, is_image):
    """An input, and a convolution of it whose result has at least this size."""
    geometry, window, _ = draw_geometry(draw, 2, 1, 7) if is_image else (POINTWISE, (1, 1), None)
    steps = zip(space, window, geometry.stride, geometry.dilation, geometry.padding)
    sizes = [max(1, (size - 1) * step + (taps - 1) * gap + 1 - sum(pads)) for size, taps, step, gap, pads in steps]
    x = draw.array(draw.size(3, 1), *sizes, draw.size(4 if is_image else 40, 1))
    shape = draw.size(5 * draw.lanes, 1), x.shape[-1], *window
    stage, expected = draw_stage(
        draw, x, shape, geometry, convolution_packing(draw.cpu, shape, geometry, channels_first=is_image)
    )
    return np.moveaxis(x, -1, 1) if is_image else x, stage, expected


@examples(8)
def test_first_layer(draw):
    with draw.running() as kernels, mock.patch.object(LineConvolution, "applies", True):
        x, stage, expected = draw_first(draw, (draw.size(9, 1), draw.size(40, 1)), is_image=True)
        assert_close(stage(draw.cpu, x), expected)
    if any(low for low, _ in stage.geometry.padding):
        assert [type(kernel) for kernel in kernels] == [LineConvolution]


@examples(12)
def test_expansion(draw):
    geometry, window, (height, width) = draw_geometry(draw, 2, 1, draw.one_of(3, 5, 9))
    space = max(1, height) + draw.one_of(0, 30), max(1, width) + draw.one_of(0, 17)
    with draw.running(), mock.patch.object(Expansion, "pays", True):
        x, first, expected = draw_first(draw, space, is_image=draw.flag())
        assert_close(wide := first(draw.cpu, x), expected)
        shape = wide.shape[-1], 1, *window
        geometry = Geometry(geometry.stride, geometry.padding, geometry.dilation, shape[0])
        packing = depthwise_packing(draw.cpu, shape)
        second, expected = draw_stage(draw, wide, shape, geometry, packing, DepthwiseConvolution)
        stages, apart = [first, second], second(draw.cpu, wide)
        assert_close(apart, expected)
        if draw.flag():
            shape = draw.size(5 * draw.lanes, 1), shape[0], 1, 1
            third, expected = draw_stage(draw, apart, shape, POINTWISE, convolution_packing(draw.cpu, shape, POINTWISE))
            stages, apart = [*stages, third], third(draw.cpu, apart)
        result = ConvolutionChain(*stages)(draw.cpu, x)
    assert_close(result, expected)
    np.testing.assert_array_equal(result, apart)  # since the number of threads decides how many kernels there are


@pytest.mark.parametrize(("l2", "count"), [(16 << 10, 1), (64 << 10, 2), (1 << 20, 3)])
def test_only_arrays_that_would_leave_the_cache_are_fused_away(machine, l2, count):
    def stage(shape, geometry=POINTWISE):
        if geometry.groups > 1:
            kind, packing = DepthwiseConvolution, depthwise_packing(machine.cpu, shape)
        else:
            kind, packing = DenseConvolution, convolution_packing(machine.cpu, shape, geometry)
        return kind(packing.pack(normal(*shape)), Finish(), shape, geometry, packing)

    with machine.running(l2=l2, threads=2) as kernels:
        halving = stage((32, 1, 3, 3), Geometry((2, 2), ((1, 1), (1, 1)), (1, 1), 32))
        ConvolutionChain(stage((32, 4, 1, 1)), halving, stage((8, 32, 1, 1)))(machine.cpu, normal(2, 40, 32, 4))
    assert len(kernels) == count
