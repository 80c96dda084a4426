"""Sums of very many terms. Equal terms round the same way each time, so their errors add up most."""

import numpy as np
import pytest

from exjax_kernels.context import Context
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.gradients.norms import LayerNorm
from exjax_kernels.native.layers import normalization, pooling
from exjax_kernels.native.layers.attention import attention
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from exjax_kernels.xla.linalg.matmul import accumulate
from tests.native import references
from tests.native.harness import assert_close

LENGTH = 300_007
TOLERANCE = 3e-6


def two_values(*shape):
    return (np.random.default_rng(0).random(shape) > 0.3) * np.float32(0.7)


def test_norms_and_softmax(machine):
    x = two_values(1, LENGTH)
    with machine.running():
        by_layer, by_rms = (
            normalization.row_norm(machine.cpu, x, None, None, 0.0),
            normalization.row_norm(machine.cpu, x, None, None, 0.0, centred=False),
        )
        by_group, weights = (
            normalization.GroupNorm(1, None, None, 0.0)(machine.cpu, x[..., None]),
            normalization.softmax(machine.cpu, x),
        )
    assert_close(by_layer, references.norm(x, (1,), 0.0), TOLERANCE)
    assert_close(by_group[..., 0], references.norm(x, (1,), 0.0), TOLERANCE)
    assert_close(by_rms, references.norm(x, (1,), 0.0, centred=False), TOLERANCE)
    assert abs(weights.sum(dtype=np.float64) - 1) < TOLERANCE


def test_means_of_an_image(machine):
    x = np.full((1, 301, 1001, 1), 0.7, np.float32)
    with machine.running():
        pooled, mean = (
            pooling.avg_pool(machine.cpu, x, x.shape[1:3], (1, 1), (0, 0), False, True),
            pooling.spatial_mean(machine.cpu, x),
        )
    assert_close(np.concatenate([pooled.ravel(), mean.ravel()]), np.full(2, 0.7), TOLERANCE)


def test_the_gradient_of_a_layer_norm(machine):
    """A norm's result has a fixed sum and a fixed size, so a gradient that is made of those gives the input none."""
    x = two_values(1, LENGTH)
    gradient = (references.norm(x, (1,), 0.0) + 0.7).astype(np.float32)
    with machine.running():
        for_x, *_ = LayerNorm(machine.cpu, 0.0).backward([True] * 3, gradient, x, np.ones(LENGTH, np.float32), None)
    assert_close(for_x, np.zeros(x.shape), 3 * TOLERANCE)


def test_a_linear_layer(machine):
    x, weight = two_values(2, 70_001), np.full((3, 70_001), 0.3, np.float32)
    with machine.running():
        packing = linear_packing(machine.cpu, [weight.shape])
        (result,) = LinearLayers([LinearLayer(3, [packing.pack(weight)], Finish())], packing)(machine.cpu, x)
    assert_close(result, x.astype(np.float64) @ weight.T, 3 * TOLERANCE)


def test_one_row_times_a_matrix_in_xla():
    x, matrix = two_values(1, LENGTH), np.full((LENGTH, 3), 0.3, np.float32)
    assert_close(np.asarray(accumulate(x, matrix, Context("cpu"))), x.astype(np.float64) @ matrix, 3 * TOLERANCE)


@pytest.mark.parametrize("queries", [1, 17])
def test_attention_to_many_keys(machine, queries):
    query, value = np.zeros((1, 1, queries, 2), np.float32), two_values(1, 1, 70_001, 2)
    with machine.running():
        result = attention(machine.cpu, query, value, value)
    assert_close(result, query + value.mean(2, np.float64), 3 * TOLERANCE)
