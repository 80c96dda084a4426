"""The layers of a training step: each value and gradient against its plain function's, in float64."""

from dataclasses import replace

import jax
import numpy as np

from exjax_kernels.native.gradients.attention import Attention
from exjax_kernels.native.gradients.convolution import Convolution
from exjax_kernels.native.gradients.embedding import Embedding
from exjax_kernels.native.gradients.gelu import Gelu
from exjax_kernels.native.gradients.linear import product, weight_gradient
from exjax_kernels.native.gradients.norms import BatchNorm, LayerNorm
from exjax_kernels.native.gradients.pooling import MaxPool
from exjax_kernels.native.layers.geometry import Geometry
from tests.native import references
from tests.native.examples import examples
from tests.native.harness import assert_close


def finite(draw, *shape):
    return draw.array(*shape, specials=())


def check(draw, layer, *inputs, differentiated=3, tolerance=3e-5):
    chosen = [index for index, x in enumerate(inputs[:differentiated]) if x is not None]

    @jax.jit
    def reference(arrays, gradient):
        result, pull_back = jax.vjp(lambda given: layer.plain(*(dict(enumerate(inputs)) | given).values()), arrays)
        return result, pull_back(gradient)[0]

    with draw.running():
        native = replace(layer, cpu=draw.cpu)  # with the caches and threads that were drawn
        result = native.forward(*inputs)
        gradient = finite(draw, *result.shape)
        gradients = native.backward([True] * len(inputs), gradient, *inputs)
    with jax.enable_x64(True):
        wide = {index: inputs[index].astype(np.float64) for index in chosen}
        expected, expected_gradients = jax.device_get(reference(wide, gradient.astype(np.float64)))
    for found, wanted in [(result, expected), *((gradients[index], expected_gradients[index]) for index in chosen)]:
        assert_close(np.asarray(found), wanted, tolerance)


@examples(6)
def test_product(draw):
    rows, depth, columns = draw.size(130, 1), draw.size(150, 1), draw.size(9 * draw.lanes, 1)
    left, right, bias = draw.array(rows, depth), draw.array(depth, columns, scale=depth**-0.5), None
    with draw.running():
        if draw.flag():
            transposed, bias = draw.flag(), draw.optional(columns)
            result = product(draw.cpu, left, right.T if transposed else right, bias, transposed=transposed)
        else:
            result = weight_gradient(draw.cpu, left.T, right, draw.optional(1))
    assert_close(result, references.product(left, right) + (0 if bias is None else bias))


@examples(2)
def test_attention(draw):
    (batch, heads), (queries, keys), (width, values) = (draw.sizes(2, most, 1) for most in (2, 90, 40))
    scores = batch, heads, queries, keys
    mask = finite(draw, *(draw.one_of(size, 1) for size in scores[:3]), keys)
    mask[mask < draw.one_of(-1, 0.5)] = draw.one_of(-np.inf, -1e4)
    if mask.min() > -np.inf:  # or float32 would round a row that is all that low
        mask[..., 0] = 0
    mask[0, 0, 0] = draw.one_of(-np.inf, 0)
    seeds = draw.rng.integers(-(2**31), 2**31, (*scores[:3], 1), np.int32)
    segments = [draw.rng.integers(0, 2, (batch, length), np.int32) for length in (queries, keys)]
    left, right = (draw.one_of(None, 0, draw.integer(-3, 40)) for _ in range(2))
    if (mask == -1e4).any():  # likewise
        segments, left, right = [None, None], None, None
    inputs = [
        finite(draw, batch, rows, heads, size) for rows, size in [(queries, width), (keys, width), (keys, values)]
    ]
    check(
        draw,
        Attention(draw.cpu, width**-0.5, left=left, right=right, dropout_p=0.2),
        *inputs,
        draw.one_of(mask, None),
        *draw.one_of(segments, [None, None]),
        draw.one_of(seeds, None),
    )


@examples(2)
def test_convolution(draw):
    window, stride, dilation = ((draw.one_of(*sizes), draw.one_of(*sizes)) for sizes in [(3, 1, 2), (1, 2), (1, 1, 2)])
    padding = tuple((size, size) for size in (draw.integer(0, 3), draw.integer(0, 3)))
    space = [(taps - 1) * gap + draw.size(9, 1) for taps, gap in zip(window, dilation)]
    inputs, outputs = draw.sizes(2, 4 * draw.lanes, 1)
    x, weight = finite(draw, draw.size(3, 1), *space, inputs), finite(draw, outputs, inputs, *window)
    check(draw, Convolution(draw.cpu, Geometry(stride, padding, dilation)), x, weight, finite(draw, outputs))


@examples(2)
def test_norms(draw):
    rows, width = draw.size(300, 4), draw.size(70, 4)
    x, weight, bias = finite(draw, rows, width) + draw.one_of(0, 30), finite(draw, width), finite(draw, width)
    check(draw, draw.one_of(LayerNorm, BatchNorm)(draw.cpu, 1e-2), x, weight, bias, tolerance=1e-4)


@examples(2)
def test_gelu(draw):
    check(draw, Gelu(draw.cpu, draw.one_of("none", "tanh")), 4 * finite(draw, draw.size(70, 1), draw.one_of(1, 7, 300)))


@examples(2)
def test_max_pool(draw):
    size, stride = draw.sizes(2, 3, 1), draw.sizes(2, 3, 1)
    padding = tuple(draw.integer(0, taps // 2) for taps in size)
    x = draw.array(draw.size(3, 1), *(taps + draw.size(7) for taps in size), draw.size(40, 1), specials=[np.nan])
    check(draw, MaxPool(draw.cpu, size, stride, padding, draw.flag()), x.round())


@examples(1)
def test_embedding(draw):
    size = draw.one_of(5, 3000)
    indices = draw.rng.integers(0, 5, draw.sizes(2, 9, 1), np.int32)
    check(
        draw, Embedding(draw.cpu, draw.one_of(2, -1)), finite(draw, size, draw.size(70, 1)), indices, differentiated=1
    )


def test_a_mask_that_fills_hides_a_nan(machine):
    ones, mask = np.ones((1, 3, 1, 2), np.float32), np.array([[[[0, 0, -np.inf]]]], np.float32)
    key = np.where(np.arange(3)[:, None, None] == 2, np.nan, ones)
    with machine.running():
        filled, added = (
            Attention(machine.cpu, 1.0, fills=fills).forward(ones, key, ones, mask) for fills in (True, False)
        )
    assert_close(filled, ones)
    assert np.isnan(added).all()
