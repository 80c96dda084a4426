"""Winograd's method is as good as a direct sum for every output, whatever lies next to that output's window."""

from unittest import mock

import numpy as np
import pytest

from exjax_kernels.native.gradients.convolution import Convolution
from exjax_kernels.native.layers.geometry import Geometry
from exjax_kernels.native.layers.winograd.floats import Winograd
from tests.native import references
from tests.native.examples import examples
from tests.native.harness import HOST, TARGETS

# Of the sum of |input| × |weight| over an output's window. A direct sum of 576 products may err by 3.4e-5 of that.
TOLERANCE = 2e-5


@pytest.fixture(autouse=True)
def at_any_size():
    with mock.patch.object(Winograd, "pays", True):
        yield


def region(rng, shape):
    """Lone pixels, a box or a stripe of an image, in one channel or in all."""
    _, height, width, channels = shape
    top, left = rng.integers(height), rng.integers(width)
    box = np.zeros((height, width), bool)
    box[top : top + rng.integers(3, 9), left : left + rng.integers(3, 9)] = True
    pixels = [rng.random((height, width)) < 0.05, box, ~box, box.any(0) | box][rng.integers(4)]
    return pixels[..., None] & ((np.arange(channels) == rng.integers(channels)) | (rng.random() < 0.6))


def images(rng, shape):
    """One of each kind."""

    def normal():
        return rng.standard_normal(shape)

    def whole(most):
        return rng.integers(-most, most + 1, shape)

    outliers = [1e2, 1e3, -9999.0, 1e6, 1e20]
    kinds = [
        normal().clip(0),
        *(np.where(region(rng, shape), outlier, normal()) for outlier in outliers),
        np.where(region(rng, shape), 0, normal()) * 10.0 ** rng.integers(-20, 20),
        np.where(region(rng, shape), 0, normal()) * (rng.random(shape) < 0.1),
        normal() * 10 ** rng.uniform(-3, 3, shape),
        normal() * 10 ** rng.uniform(-3, 3, (*shape[:-1], 1)),
        np.where(region(rng, shape), normal(), whole(1000)),
        whole(1).clip(0),
        whole(16) / 8,
    ]
    return np.concatenate(kinds).astype(np.float32)


def filters(rng, shape):
    """A panel of each kind, since the screen judges a panel as a whole."""
    normal = rng.standard_normal(shape)
    causal = np.arange(9).reshape(3, 3) < 4
    kinds = [
        normal,
        np.ones(shape),
        rng.choice([-2, -1, 1, 3], shape),
        normal * causal,
        normal * np.eye(*shape[:2])[..., None, None],
        normal * (rng.random(shape) < 0.5),
    ]
    return np.concatenate(kinds).astype(np.float32)


def assert_as_a_direct_sum(result, x, weight, bias, geometry):
    expected = references.convolution(x, weight, geometry) + bias
    sizes = references.convolution(abs(x), abs(weight), geometry)
    error = abs(result - expected)
    np.testing.assert_array_less(error, TOLERANCE * sizes + abs(bias) * 2.0**-23 + 1e-37)

    has_fractions = references.convolution(x * 8 % 1 != 0, weight != 0, geometry) > 0
    is_exact = ~has_fractions & (weight % 1 == 0).all((1, 2, 3)) & (sizes < 2**20)
    np.testing.assert_array_equal(error[is_exact | (sizes == 0)], 0)


@examples(2)
def test_values_and_gradients(draw):
    """Training's layer gets its value from the kernel of inference, and its input's gradient too."""
    rng, channels = draw.rng, draw.one_of(32, 16, 64)
    padding = [draw.one_of(1, 0, 2) for _ in range(2)]
    forward = Geometry((1, 1), tuple((p, p) for p in padding), (1, 1))
    backward = Geometry((1, 1), tuple((2 - p, 2 - p) for p in padding), (1, 1))
    x, layer = images(rng, (1, draw.integer(7, 13), draw.integer(7, 13), channels)), Convolution(draw.cpu, forward)
    weight = filters(rng, (4 * draw.lanes, channels, 3, 3))
    bias = rng.integers(-2, 3, len(weight)).astype(np.float32)
    # The layer whose input's gradient is a convolution with `weight`.
    mirrored, its_input = weight[:, :, ::-1, ::-1].swapaxes(0, 1), np.zeros((*x.shape[:-1], len(weight)), np.float32)
    with draw.machine.running() as kernels:
        result = layer.forward(x, weight, bias)
        gradient = images(rng, (1, *result.shape[1:-1], channels))
        for_input, _, _ = layer.backward([True, False, False], gradient, its_input, mirrored, None)
    assert [type(kernel) for kernel in kernels] == [Winograd, Winograd]
    assert_as_a_direct_sum(result, x, weight, bias, forward)
    assert_as_a_direct_sum(for_input, gradient, weight, 0, backward)


@pytest.mark.parametrize("machine", TARGETS[:1], indirect=True)
def test_a_filter_that_reads_one_channel_is_screened_more_strictly(machine):
    """Its errors do not average out. With taps of one size, a spike of 600 is about 150 times a square of inputs."""
    rng, layer = np.random.default_rng(0), Convolution(machine.cpu, Geometry((1, 1), ((0, 0), (0, 0)), (1, 1)))
    x = rng.uniform(0.9, 1.1, (1, 6, 6, 256)).astype(np.float32)
    x[0, 0, 0, 0] = 600
    weight = np.zeros((4 * machine.cpu.lanes, 256, 3, 3), np.float32)
    weight[:, 0] = rng.choice([-0.7, 0.7], (len(weight), 3, 3))
    with machine.running():
        result = layer.forward(x, weight, None)
        with mock.patch.object(Winograd, "pays", False):
            np.testing.assert_array_equal(result, layer.forward(x, weight, None))


@pytest.mark.parametrize("side", [13, 14])
def test_ordinary_patches_pass_the_screen(side):
    """Or all would be done twice. A patch that is done directly has the bits of the direct kernel."""
    rng, layer = np.random.default_rng(0), Convolution(HOST, Geometry((1, 1), ((1, 1), (1, 1)), (1, 1)))
    x = rng.standard_normal((2, side, side, 64), np.float32).clip(0)
    x[1] = x[1].round()
    weight = rng.standard_normal((64, 64, 3, 3), np.float32)
    result = layer.forward(x, weight, None)
    with mock.patch.object(Winograd, "pays", False):
        ordinary, whole = np.asarray(result == layer.forward(x, weight, None)).all(-1)
    assert whole.all()
    assert not ordinary.any()
